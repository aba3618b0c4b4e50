// Requests that have ended: where each went, and how it fared.

import { h, table } from "./dom.js";
import { clock, count, host, percent, time, UNKNOWN } from "./format.js";

/** Each column's cell. An `extra` one is left out on a narrow screen. */
const HEAD = [
  ["th.extra", "Ended"],
  ["th", "Request"],
  ["th.extra", "Sent to"],
  ["th", "Status"],
  ["th.number.extra", "Tokens"],
  ["th.number.extra", "Predicted"],
  ["th.number.extra", "Held"],
  ["th.number", "First token"],
  ["th.number", "Whole"],
];

/**
 * @param {Ended[]} list
 * @param {number} started When the gateway started, in Unix time.
 */
export function requests(list, started) {
  if (list.length === 0) return h("p.note", "No request has ended yet.");
  return table(
    HEAD.map(([cell, title]) => h(cell, title)),
    list.map((request) => row(request, started)),
  );
}

/**
 * @param {Ended} request
 * @param {number} started
 */
function row({ id, route, tenant, legs, attempts, resumes, fallback, tokens, status, cause, ...rest }, started) {
  const names = legs.map(({ url, rank }) => `${host(url)} #${rank}`);
  const marks = [resumes > 0 ? "resumed" : attempts > 1 && `attempt ${attempts}`, fallback !== null && "fallback"];
  const tone = status < 400 ? "good" : status < 500 ? "warn" : "bad";
  return h(
    "tr",
    { "data-id": id },
    h("td.faint.extra", clock(started + rest.at)),
    h("td.loose", h("button.id", { title: `${id} ${route}` }, id), tenant !== null && h("span.tag", tenant)),
    h("td.extra", h("code.legs", names.join("\n→ ") || UNKNOWN)),
    h(
      "td.loose",
      h(`span.${tone}`, `${status} ${cause?.replaceAll("_", " ") ?? ""}`),
      marks.map((mark) => mark && h("span.tag.warn", mark)),
    ),
    h("td.number.extra", legs.length > 0 ? count(tokens) : UNKNOWN),
    h("td.number.extra", percent((rest.predicted_cached_tokens ?? Number.NaN) / tokens)),
    h("td.number.extra", time(rest.queued || null)),
    h("td.number", time(rest.first_token)),
    h("td.number", time(rest.duration)),
  );
}
