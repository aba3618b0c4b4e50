// The tenants and their use of their limits. Those that are being refused, or are nearest a limit, come first.

import { h, table } from "./dom.js";
import { count, sum } from "./format.js";

/** The use from which a limit is shown as near. */
const NEAR = 0.8;

/** @param {Status} status */
export function tenants({ tenants, pools, unrouted_last_minute }) {
  if (tenants.length === 0) return [];
  const outcomes = [unrouted_last_minute, ...pools.map((pool) => pool.last_minute)];
  const refusals = outcomes.map(({ limited_tenants }) => new Map(Object.entries(limited_tenants)));
  const rows = tenants.map(({ name, open_requests, max_concurrent, limits }) => {
    const open = max_concurrent === null ? [] : [{ name: "open_requests", used: open_requests, limit: max_concurrent }];
    const all = [...open, ...limits];
    const refused = sum(refusals.map((counts) => counts.get(name) ?? 0));
    return { name, open_requests, all, refused, fullest: Math.max(0, ...all.map(({ used, limit }) => used / limit)) };
  });
  rows.sort((a, b) => Math.sign(b.refused) - Math.sign(a.refused) || isNear(b.fullest) - isNear(a.fullest));
  const head = [h("th", "Name"), h("th.number", "Open"), h("th.number", "429s"), h("th", "Limits")];
  const body = rows.map(({ name, open_requests, all, refused }) =>
    h(
      "tr",
      h("td", name),
      h("td.number", count(open_requests)),
      h(refused > 0 ? "td.number.bad" : "td.number", count(refused)),
      h("td", all.length > 0 ? all.map(limit) : h("span.faint", "none")),
    ),
  );
  return [
    h("div.title", h("h2", "Tenants"), h("p.faint", "429s are those of the last minute")),
    h("div.scroll.wrap", table(head, body)),
  ];
}

/** @param {number} part */
const isNear = (part) => Number(part >= NEAR);

/** @param {Limit} limit */
function limit({ name, used, limit }) {
  const tone = used >= limit ? "bad" : isNear(used / limit) ? "warn" : "";
  const words = `${count(used)} of ${count(limit)} ${name.replaceAll("_", " ")}`;
  return h(`div.limit.${tone}`, h("progress", { value: used, max: limit, "aria-hidden": true }), h("span", words));
}
