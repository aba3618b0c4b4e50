// The row of charts. Each has the present figures above their recent past.

import { h } from "./dom.js";
import { SPAN } from "./feed.js";
import { count, percent, rate, time, UNKNOWN } from "./format.js";

/** The gateway keeps a point every five seconds, so it was frozen or away during a longer pause than this. */
const GAP = 8;
/** The axis grows from this span with what is known, so that a gateway just started does not have blank charts. */
const LEAST_SPAN = 30;

/** @typedef {(value: number) => string} Format */
/** @typedef {{name: string, label: string, tone: string, ownUnit?: Format, isRare?: boolean}} Series */
/** @typedef {{title: string, format: Format, least: number, series: Series[]}} Chart */

/** @type {(name: string) => Series[]} */
const quantiles = (name) => [
  { name: `${name}_p50`, label: "median", tone: "first" },
  { name: `${name}_p95`, label: "p95", tone: "second" },
];

/** @type {Chart[]} */
const CHARTS = [
  {
    title: "Requests a second",
    format: rate,
    least: 1,
    series: [
      { name: "ended", label: "ended", tone: "first" },
      { name: "failed", label: "failed", tone: "alarm" },
      { name: "unrouted", label: "refused", tone: "second", isRare: true },
    ],
  },
  { title: "First token", format: time, least: 0.01, series: quantiles("first_token") },
  { title: "Whole answer", format: time, least: 0.01, series: quantiles("duration") },
  {
    title: "Queue",
    format: count,
    least: 2,
    series: [
      { name: "held", label: "held", tone: "first" },
      { name: "queue_wait_p95", label: "p95 wait", tone: "plain", ownUnit: time },
    ],
  },
  {
    title: "Cache pressure",
    format: percent,
    least: 1,
    series: [
      { name: "live_share", label: "sessions", tone: "first" },
      { name: "kv_usage", label: "running", tone: "second" },
    ],
  },
  {
    title: "Cache hits",
    format: percent,
    least: 1,
    series: [
      { name: "reported", label: "reported", tone: "first" },
      { name: "predicted", label: "predicted", tone: "second" },
    ],
  },
];

/**
 * @param {Figures[]} all The last is the latest answer's.
 * @param {number} now
 * @param {boolean} isStale
 */
export function charts(all, now, isStale) {
  const points = all.filter(({ at }) => now - at <= SPAN);
  return CHARTS.map((each) => chart(each, points, now, isStale ? undefined : points.at(-1)));
}

/**
 * @param {Chart} chart
 * @param {Figures[]} points
 * @param {number} now
 * @param {Figures | undefined} present
 */
function chart({ title, format, least, series: all }, points, now, present) {
  /** @param {string} name */
  const occurs = (name) => points.some((point) => point[name]);
  const series = all.filter(({ name, isRare }) => !isRare || occurs(name));
  const drawn = series.filter(({ name, tone, ownUnit }) => !ownUnit && (tone !== "alarm" || occurs(name)));
  const top = roundUp(Math.max(least, ...drawn.flatMap(({ name }) => points.map((point) => point[name] || 0))));
  const span = Math.max(LEAST_SPAN, now - (points[0]?.at ?? now - SPAN));
  /** @param {Figures} point */
  const x = (point) => (100 - (100 * (now - point.at)) / span).toFixed(2);

  const lines = drawn.flatMap(({ name, tone }) =>
    runs(points, name).flatMap((run) => {
      const line = run.map((point) => `${x(point)},${(100 - (100 * point[name]) / top).toFixed(2)}`).join(" ");
      return [
        h(`path.area.${tone}`, { d: `M${x(run[0])},100 ${line} V100` }),
        h(`path.line.${tone}`, { d: `M${line} h0` }),
      ];
    }),
  );
  const reloads = points
    .filter((point, at) => point.reloads > points[at - 1]?.reloads)
    .map((point) => `M${x(point)},0 V100`);
  const figures = series.map(({ name, label, tone, ownUnit }) =>
    h(`div.${tone}`, h("dt", label), h("dd", present ? (ownUnit ?? format)(present[name]) : UNKNOWN)),
  );
  return h(
    "figure.card",
    h("h2", title),
    h("dl", figures),
    h("p.axis", format(top).replace(/\.0\b/, "")),
    h(
      "svg",
      { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": `${title}, over time` },
      h("path.grid", { d: "M0,0 H100 M0,50 H100 M0,100 H100" }),
      h("path.reload", { d: reloads.join(" ") }),
      lines,
    ),
    h("p.axis", h("span", `${time(span)} ago`), reloads.length > 0 && h("span.key", "reload"), h("span", "now")),
  );
}

/**
 * The stretches in which a figure is known.
 * @param {Figures[]} points
 * @param {string} name
 */
function runs(points, name) {
  /** @type {Figures[][]} */
  const found = [[]];
  for (const [at, point] of points.entries()) {
    if (!Number.isFinite(point[name]) || point.at - points[at - 1]?.at > GAP) found.push([]);
    if (Number.isFinite(point[name])) found[found.length - 1].push(point);
  }
  return found.filter((run) => run.length > 0);
}

/** @param {number} value */
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * ([1, 1.5, 2, 3, 4, 6, 8].find((step) => step * unit >= value) ?? 10);
}
