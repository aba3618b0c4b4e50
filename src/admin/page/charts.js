// The row of charts. Each has the present figures above their recent past.

import { h } from "./dom.js";
import { count, percent, rate, time } from "./format.js";
import { WINDOW } from "./history.js";

/** @typedef {import("./history.js").Point} Point */
/** @typedef {(value: number) => string} Format */
/** @typedef {{name: string, label: string, tone: string, ownUnit?: Format}} Series */
/** @typedef {{title: string, format: Format, least: number, series: Series[]}} Chart */

/** @type {(name: string) => Series[]} */
const quantiles = (name) => [
  { name: `${name}50`, label: "median", tone: "first" },
  { name: `${name}95`, label: "p95", tone: "second" },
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
    ],
  },
  { title: "Time to first token", format: time, least: 0.01, series: quantiles("firstToken") },
  { title: "Time to whole answer", format: time, least: 0.01, series: quantiles("duration") },
  {
    title: "Queue",
    format: count,
    least: 2,
    series: [
      { name: "held", label: "held", tone: "first" },
      { name: "wait95", label: "p95 wait", tone: "plain", ownUnit: time },
    ],
  },
  {
    title: "Live sessions",
    format: percent,
    least: 1,
    series: [
      { name: "liveMean", label: "of caches", tone: "first" },
      { name: "waitingForRoom", label: "wait for room", tone: "plain", ownUnit: count },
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

/** @param {Point[]} points */
export const charts = (points) => CHARTS.map((each) => chart(each, points));

/**
 * @param {Chart} chart
 * @param {Point[]} points
 */
function chart({ title, format, least, series }, points) {
  const now = points[points.length - 1];
  const drawn = series.filter(
    ({ name, tone, ownUnit }) => !ownUnit && (tone !== "alarm" || points.some((point) => point[name])),
  );
  const top = roundUp(Math.max(least, ...drawn.flatMap(({ name }) => points.map((point) => point[name] || 0))));
  // The axis grows with what is known, so a page just opened is not mostly blank.
  const span = Math.max(WINDOW, now.at - points[0].at);
  /** @param {Point} point */
  const x = (point) => (100 - (100 * (now.at - point.at)) / span).toFixed(2);

  const lines = drawn.flatMap(({ name, tone }) =>
    runs(points, name).flatMap((run) => {
      const line = run.map((point) => `${x(point)},${(100 - (100 * point[name]) / top).toFixed(2)}`).join(" ");
      return [
        h(`path.area.${tone}`, { d: `M${x(run[0])},100 ${line} V100` }),
        h(`path.line.${tone}`, { d: `M${line} h0` }),
      ];
    }),
  );
  const reloads = points.filter((point) => point.reloads > 0).map((point) => `M${x(point)},0 V100`);
  const figures = series.map(({ name, label, tone, ownUnit }) =>
    h(`div.${tone}`, h("dt", label), h("dd", (ownUnit ?? format)(now[name]))),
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
 * @param {Point[]} points
 * @param {string} name
 */
function runs(points, name) {
  /** @type {Point[][]} */
  const found = [[]];
  for (const point of points) {
    if (Number.isFinite(point[name])) found[found.length - 1].push(point);
    else found.push([]);
  }
  return found.filter((run) => run.length > 0);
}

/** @param {number} value */
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * ([1, 1.5, 2, 3, 4, 6, 8].find((step) => step * unit >= value) ?? 10);
}
