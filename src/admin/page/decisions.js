// The last requests of a pool: where each went, and how it fared.

import { h, table } from "./dom.js";
import { count, host, percent, time, UNKNOWN } from "./format.js";

const WORDS = ["Ended", "Request", "Sent to", "Status"];
const FIGURES = ["Tokens", "Predicted", "Held", "First token", "Whole"];

/**
 * @param {Decision[]} list
 * @param {number} now On the gateway's clock.
 */
export function decisions(list, now) {
  if (list.length === 0) return h("p.note", "No request has ended yet.");
  return table(
    [...WORDS.map((name) => h("th", name)), ...FIGURES.map((name) => h("th.number", name))],
    list.map((decision) => row(decision, now)),
  );
}

/**
 * @param {Decision} decision
 * @param {number} now
 */
function row({ id, route, tenant, legs, attempts, tokens, status, cause, ...rest }, now) {
  const clock = new Date(Date.now() - 1000 * (now - rest.at)).toLocaleTimeString("en-GB");
  const names = legs.map((leg) => (leg ? `${host(leg.url)} #${leg.rank}` : "a worker since removed"));
  const figures = [
    legs.length > 0 ? count(tokens) : UNKNOWN,
    percent((rest.predicted_cached_tokens ?? Number.NaN) / tokens),
    time(rest.queued || null),
    time(rest.first_token),
    time(rest.duration),
  ];
  const tone = status < 400 ? "good" : status < 500 ? "warn" : "bad";
  return h(
    "tr",
    h("td.faint", clock),
    h("td", h("code.id", { title: `${id} ${route}` }, id), tenant !== null && h("span.tag", tenant)),
    h("td", h("code.legs", names.join("\n→ ") || UNKNOWN), attempts > 1 && h("span.tag", `attempt ${attempts}`)),
    h(`td.${tone}`, `${status} ${cause?.replaceAll("_", " ") ?? ""}`),
    figures.map((figure) => h("td.number", figure)),
  );
}
