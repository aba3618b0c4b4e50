// A pool's targets: a table of the first few dozen, and for a larger pool a map of them all.

import { h, table } from "./dom.js";
import { count, exact, host, percent, rate, several } from "./format.js";
import { WINDOW } from "./history.js";

const MAX_ROWS = 64;
/** A pool with more gets a map, and its table puts what is wrong first. */
const SMALL = 16;
const SHADES = 4;

/** @typedef {Target & import("./history.js").Trend & {open: number}} Row */
/** @typedef {"open" | "queued_tokens" | "kv_usage" | "live_share" | "rate" | "reported" | "predicted"} Figure */
/** @typedef {{name: Figure, title: string, hint: string, format: (value: number) => string, full?: number}} Column */

/** @type {Column[]} A column that has a bar says how much fills it, at the least. */
const COLUMNS = [
  { name: "open", title: "Open", hint: "Open requests, from this gateway and elsewhere", format: count, full: 8 },
  { name: "queued_tokens", title: "To prefill", hint: "Prompt tokens still to prefill", format: count, full: 8000 },
  { name: "kv_usage", title: "KV cache", hint: "The part in use", format: percent, full: 1 },
  {
    name: "live_share",
    title: "Live",
    hint: "The part of the cache that live sessions take",
    format: percent,
    full: 1,
  },
  { name: "rate", title: "Sent/s", hint: `Requests a second, over ${WINDOW} s`, format: rate, full: 1 },
  { name: "reported", title: "Hits", hint: "Prompt tokens that the engine reports as cached", format: percent },
  { name: "predicted", title: "Predicted", hint: "Prompt tokens that the gateway expected cached", format: percent },
];

/** @param {Target} target */
const labels = (target) => Object.entries(target.labels).map((label) => label.join("="));

/** @param {Pool} pool */
export function census({ targets, models }) {
  const states = [...new Set(targets.map((target) => target.state))];
  const counts = states.map((state) => `${exact(targets.filter((target) => target.state === state).length)} ${state}`);
  const engines = new Set(targets.filter((target) => target.state === "up").map((target) => target.engine));
  return [counts.join(", "), ...engines, ...models].join(" · ");
}

/**
 * @param {Pool} pool
 * @param {import("./history.js").History} history
 * @param {string} filter
 * @param {string | undefined} sortBy
 */
export function targets(pool, history, filter, sortBy) {
  const words = filter.toLowerCase().split(/\s+/);
  const rows = pool.targets
    .filter((target) => {
      const text = [target.url, target.state, target.role, ...labels(target)].join(" ").toLowerCase();
      return words.every((word) => text.includes(word));
    })
    .map((target) => ({ ...target, ...history.trend([target]), open: Math.round(target.inflight + target.outside) }));
  const scales = COLUMNS.map(({ name, full }) => rows.reduce((most, row) => Math.max(most, row[name] || 0), full ?? 0));
  const isLarge = pool.targets.length > SMALL;
  const overview = isLarge && map(rows, scales[0]);

  const order = COLUMNS.find((column) => column.name === sortBy)?.name;
  if (order) rows.sort((a, b) => (b[order] || 0) - (a[order] || 0));
  else if (isLarge) rows.sort((a, b) => Number(a.state === "up") - Number(b.state === "up"));
  const head = COLUMNS.map(({ name, title, hint, full }) =>
    h(
      full ? "th.barred" : "th.number",
      { "aria-sort": name === order && "descending" },
      h("button", { "data-sort": name, title: hint }, title),
    ),
  );
  const body = rows.slice(0, MAX_ROWS).map((each) => row(each, scales));
  const rest = rows.length - body.length;
  return [
    overview,
    h("div.scroll", table([h("th", "Worker"), h("th.number", "Rank"), h("th", "State"), ...head], body)),
    rest > 0 && h("p.note", `${exact(rest)} more. Filter, sort by a column, or click the map to see them.`),
    rows.length === 0 && h("p.note", filter ? "No target matches." : "This pool has no workers."),
  ];
}

/**
 * @param {Row} target
 * @param {number[]} scales
 */
function row(target, scales) {
  const tags = [...(target.role === "regular" ? [] : [target.role]), ...labels(target)];
  const figures = COLUMNS.map(({ name, format, full }, at) => {
    const bar = h("progress", { value: target[name] || 0, max: scales[at], "aria-hidden": true });
    return full ? h("td", h("div.bar", h("span", format(target[name])), bar)) : h("td.number", format(target[name]));
  });
  const cause = target.cause !== null && h("td.cause.bad", { colspan: COLUMNS.length - 1 }, target.cause);
  return h(
    "tr",
    h(
      "td.worker",
      h("code", host(target.url)),
      tags.map((tag) => h("span.tag", tag)),
      target.failures > 0 && h("span.tag.bad", several(target.failures, "failure")),
    ),
    h("td.number", String(target.rank)),
    h("td", h(`span.state.${target.state}`, { title: target.state === "drained" && "Safe to stop" }, target.state)),
    cause ? [figures[0], cause] : figures,
  );
}

/**
 * @param {Row[]} rows
 * @param {number} most The open requests that get the darkest shade.
 */
function map(rows, most) {
  const cells = rows.map(({ url, rank, state, open }) =>
    h(`i.${state}`, {
      "data-url": url,
      "data-shade": Math.ceil((SHADES * open) / most),
      title: `${host(url)} rank ${rank}: ${state}, ${open} open`,
    }),
  );
  return h("div.map", { role: "img", "aria-label": "Each target, shaded by its open requests" }, cells);
}
