// A tab for each pool, which says how it fares without being opened.

import { h } from "./dom.js";
import { exact, rate, several, sum, time } from "./format.js";

/** The name under which the gateway counts requests that reach no pool. */
const UNROUTED = "";

/** @param {string} pool */
export const link = (pool) => `#${encodeURIComponent(pool)}`;

/**
 * One pool's part of a point. Requests that reach no pool were meant for it if it is the only one.
 * @param {Point} point
 * @param {string} pool
 * @returns {Figures}
 */
export function figuresOf({ at, reloads, pools }, pool) {
  const own = Object.hasOwn(pools, pool) ? pools[pool] : {};
  const unrouted = pools[UNROUTED];
  const isLone = Object.keys(pools).every((name) => name === pool || name === UNROUTED);
  if (!isLone) return { ...own, at, reloads, unrouted: unrouted.failed };
  return { ...own, at, reloads, ended: own.ended + unrouted.ended, failed: own.failed + unrouted.failed };
}

/**
 * @param {Live} live
 * @param {Pool} selected
 * @param {boolean} isStale
 */
export function tabs(live, selected, isStale) {
  return live.status.pools.map((pool) => {
    const severities = live.troubles.filter((trouble) => trouble.pool === pool.name).map(({ severity }) => severity);
    const [tone, state] = isStale ? ["plain", "unknown"] : condition(pool, severities);
    const { ended, first_token_p95 } = figuresOf(live.present, pool.name);
    const up = pool.targets.filter((target) => target.state === "up").length;
    const facts = [`${exact(up)} of ${exact(pool.targets.length)} up`, `${rate(ended)}/s`];
    if (Number.isFinite(first_token_p95)) facts.push(`first token p95 ${time(first_token_p95)}`);
    return h(
      "a",
      { href: link(pool.name), "aria-current": pool === selected && "page" },
      h("b", pool.name),
      h(`span.state.${tone}`, state),
      !isStale && h("span.faint", facts.join(" · ")),
    );
  });
}

/**
 * @param {Pool} pool
 * @param {string[]} severities
 */
function condition({ ready }, severities) {
  if (severities.includes("critical")) return ["bad", ready ? "failing" : "cannot serve"];
  if (severities.length > 0) return ["warn", several(severities.length, "warning")];
  return ready ? ["good", "well"] : ["plain", "no worker"];
}

/**
 * What the gateway has done to spare clients a failure.
 * @param {Pool} pool
 * @param {Activity} activity
 */
export function recoveries({ last_minute: { retries, resumes, fallbacks } }, activity) {
  const counts = [
    `${exact(retries)} ${retries === 1 ? "retry" : "retries"}`,
    `${several(resumes, "stream")} resumed (${exact(activity.resumes)} since the start)`,
    several(sum(Object.values(fallbacks)), "fallback"),
  ];
  return `Last minute: ${counts.join(" · ")}`;
}
