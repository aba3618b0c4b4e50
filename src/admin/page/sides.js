// The policy in force beside a candidate that has a share of the sessions.

import { h, table } from "./dom.js";
import { basename, exact, percent, time, UNKNOWN } from "./format.js";

/** With fewer requests on a side, its p95 rests on a handful of them. */
const ENOUGH = 200;

/** @typedef {{title: string, read: (side: Side) => number | null, format: (value: number | null) => string}} Measure */

/** @type {(title: string, name: "first_token" | "duration") => Measure[]} */
const latencies = (title, name) => [
  { title: `${title}, mean`, read: (side) => side[name].mean, format: time },
  { title: `${title}, median`, read: (side) => side[name].p50, format: time },
  { title: `${title}, p95`, read: (side) => side[name].p95, format: time },
];

/** @type {Measure[]} */
const TIMES = [...latencies("First token", "first_token"), ...latencies("Whole answer", "duration")];
/** @type {Measure[]} */
const SHARES = [
  { title: "Cache hits", read: (side) => side.cached_tokens / side.prompt_tokens, format: percent },
  { title: "Errors", read: (side) => side.errors / side.requests, format: (part) => percent(part, 1) },
];

/** @param {[Side, Side]} both */
export function sides(both) {
  const [current, candidate] = both;
  const fewest = Math.min(current.requests, candidate.requests);
  const isEnough = fewest >= ENOUGH;
  /** @type {(measure: Measure, change: (before: number, after: number) => string) => Element} */
  const row = ({ title, read, format }, change) =>
    h(
      isEnough ? "tr" : "tr.faint",
      h("td.loose", title),
      both.map((side) => h("td.number", format(read(side)))),
      h("td.number", isEnough ? change(read(current) ?? Number.NaN, read(candidate) ?? Number.NaN) : UNKNOWN),
    );
  /** @type {(title: string, words: (side: Side) => string) => Element} */
  const fact = (title, words) =>
    h(
      "tr",
      h("td.loose", title),
      both.map((side) => h("td.number", words(side))),
      h("td"),
    );
  const head = () => [h("th"), ...["Current", "Candidate", "Change"].map((title) => h("th.number", title))];
  const totals = [
    fact("Policy", (side) => basename(side.policy)),
    fact("Share of sessions", (side) => percent(side.share)),
    fact("Requests", (side) => exact(side.requests)),
    ...SHARES.map((measure) => row(measure, (before, after) => signed(100 * (after - before), 1, " points"))),
  ];
  const times = TIMES.map((measure) => row(measure, (before, after) => signed(100 * (after / before - 1), 0, "%")));
  const caveat = `Too few requests to tell: one side has ${exact(fewest)}, and each needs ${ENOUGH}.`;
  return [
    h("div.title", h("h2", "Candidate policy"), h("p.faint", "Since it was loaded")),
    !isEnough && h("p.note.warn", caveat),
    h(
      "div.pair",
      [totals, times].map((rows) => h("div.scroll", table(head(), rows))),
    ),
    h("p.note", "The two share the pool's workers, so the load of each also slows the other."),
  ];
}

/** @type {(value: number, digits: number, unit: string) => string} */
function signed(value, digits, unit) {
  if (!Number.isFinite(value)) return UNKNOWN;
  return value.toLocaleString("en", { signDisplay: "exceptZero", maximumFractionDigits: digits }) + unit;
}
