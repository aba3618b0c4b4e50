// A pool's targets: a table of the first few dozen, and for a larger pool a map of them all.

import { h, table } from "./dom.js";
import { count, exact, host, percent, rate, several } from "./format.js";

const MAX_ROWS = 64;
/** A pool with more gets a map. */
const SMALL = 16;
const SHADES = 4;
/** The order of the rows, unless they are sorted by a column. */
const STATES = ["down", "ejected", "probing", "draining", "up", "drained"];

/** @typedef {Target & Trend & {open: number, lastRank?: number}} Row */
/** @typedef {"open" | "queued_tokens" | "kv_usage" | "live_share" | "rate" | "reported" | "predicted"} Figure */
/** @typedef {{name: Figure, title: string, hint: string, format: (value: number) => string, full?: number}} Column */

/** @type {Column[]} A column that has a bar says how much fills it, at the least. */
const COLUMNS = [
  { name: "open", title: "Open", hint: "Open requests, from this gateway and elsewhere", format: count, full: 8 },
  { name: "kv_usage", title: "KV", hint: "The part of the KV cache in use", format: percent, full: 1 },
  { name: "live_share", title: "Live", hint: "The part of it that live sessions take", format: percent, full: 1 },
  { name: "queued_tokens", title: "To prefill", hint: "Prompt tokens still to prefill", format: count, full: 8000 },
  { name: "rate", title: "Sent/s", hint: "Requests sent to it, a second", format: rate },
  { name: "reported", title: "Hits", hint: "Prompt tokens that the engine reports as cached", format: percent },
  { name: "predicted", title: "Predicted", hint: "Prompt tokens that the gateway expected cached", format: percent },
];
/** The columns that a narrow screen has room for. */
const ESSENTIAL = 2;

/** @param {Target} target */
const labels = (target) => Object.entries(target.labels).map((label) => label.join("="));

/**
 * An idle rank must not make a busy worker look safe to stop, so it is drained only once its whole worker is.
 * @param {Target[]} targets
 * @param {Drain[]} drains
 */
function withDrains(targets, drains) {
  const busy = new Set(drains.filter((drain) => !drain.is_safe).map((drain) => drain.url));
  return targets.map((it) => (it.state === "drained" && busy.has(it.url) ? { ...it, state: "draining" } : it));
}

/**
 * @param {Pool} pool
 * @param {Drain[]} drains
 */
export function census(pool, drains) {
  const targets = withDrains(pool.targets, drains);
  const counts = STATES.flatMap((state) => {
    const number = targets.filter((target) => target.state === state).length;
    return number > 0 ? [`${exact(number)} ${state}`] : [];
  });
  const engines = new Set(targets.filter((target) => target.state === "up").map((target) => target.engine));
  return [counts.join(", "), ...engines].join(" · ");
}

/**
 * @param {Pool} pool
 * @param {Live} live
 * @param {{filter: string, sortBy: string | undefined, isStale: boolean}} view
 */
export function targets(pool, { activity, drains }, { filter, sortBy, isStale }) {
  const words = filter.toLowerCase().split(/\s+/);
  const { trends } = activity[pool.name];
  const rows = withDrains(pool.targets, drains)
    .map((target, at) => ({ ...target, ...trends[at], open: Math.round(target.inflight + target.outside) }))
    .filter((target) => {
      const text = [target.url, target.state, target.role, ...labels(target)].join(" ").toLowerCase();
      return words.every((word) => text.includes(word));
    });
  const scales = COLUMNS.map(({ name, full }) => rows.reduce((most, row) => Math.max(most, row[name] || 0), full ?? 0));
  const overview = pool.targets.length > SMALL && map(rows, scales[0]);

  const order = COLUMNS.find((column) => column.name === sortBy)?.name;
  if (order) rows.sort((a, b) => (b[order] || 0) - (a[order] || 0));
  else rows.sort((a, b) => STATES.indexOf(a.state) - STATES.indexOf(b.state) || b.failures - a.failures);
  const head = COLUMNS.map(({ name, title, hint, full }, at) =>
    h(
      `th.${full ? "barred" : "number"}.${at < ESSENTIAL ? "" : "extra"}`,
      { "aria-sort": name === order && "descending" },
      h("button", { "data-sort": name, title: hint }, title),
    ),
  );
  const listed = mergeDown(rows);
  const body = listed.slice(0, MAX_ROWS).map((each, at) => row(each, listed[at - 1], scales, isStale));
  const rest = listed.length - body.length;
  return [
    overview,
    h("div.scroll", table([h("th", "Worker and rank"), h("th", "State"), ...head], body)),
    rest > 0 && h("p.note", `${exact(rest)} more. Filter, sort by a column, or click the map to see them.`),
    rows.length === 0 && h("p.note", filter ? "No target matches." : "This pool has no workers."),
  ];
}

/**
 * A worker goes down as a whole, so it gets one row however many ranks it has. Its last figures no longer hold.
 * @param {Row[]} rows
 */
function mergeDown(rows) {
  /** @type {Map<string, Row>} */
  const merged = new Map();
  return rows.flatMap((row) => {
    if (row.state !== "down") return [row];
    const first = merged.get(row.url);
    if (!first) {
      const copy = { ...row, kv_usage: Number.NaN, live_share: Number.NaN };
      merged.set(row.url, copy);
      return [copy];
    }
    first.lastRank = Math.max(first.lastRank ?? first.rank, row.rank);
    first.rank = Math.min(first.rank, row.rank);
    first.open += row.open;
    first.failures += row.failures;
    return [];
  });
}

/**
 * @param {Row} target
 * @param {Row | undefined} above Labels are the worker's, so they are not repeated under it.
 * @param {number[]} scales
 * @param {boolean} isStale
 */
function row(target, above, scales, isStale) {
  const tags = [
    ...(target.role === "regular" ? [] : [target.role]),
    ...(above?.url === target.url ? [] : labels(target)),
  ];
  const figures = COLUMNS.map(({ name, format, full }, at) => {
    const extra = at < ESSENTIAL ? "" : "extra";
    if (!full) return h(`td.number.${extra}`, format(target[name]));
    const bar = h("progress", { value: target[name] || 0, max: scales[at], "aria-hidden": true });
    return h(`td.${extra}`, h("div.bar", h("span", format(target[name])), bar));
  });
  return h(
    "tr",
    h(
      "td.worker",
      h("code", `${host(target.url)} #${target.rank}${target.lastRank === undefined ? "" : `–${target.lastRank}`}`),
      target.failures > 0 && h("span.tag.bad", several(target.failures, "failure")),
      tags.map((tag) => h("span.tag", { title: tag }, tag)),
      target.cause !== null && h("div.bad", target.cause),
    ),
    h("td", h(`span.state.${target.state}`, isStale ? `was ${target.state}` : target.state)),
    figures,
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
