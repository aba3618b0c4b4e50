// The top of the page: whether the gateway is well, what is wrong, and which workers are safe to stop.

import { Refused } from "./api.js";
import { h } from "./dom.js";
import { clock, exact, several, time } from "./format.js";
import { link } from "./pools.js";
import { listing } from "./script.js";

/** Further troubles or drains are folded away, so that the rest of the page stays within reach. */
const UNFOLDED_TROUBLES = 8;
const UNFOLDED_DRAINS = 4;

/** @param {Live} live */
export function verdict({ troubles }) {
  const critical = troubles.filter(({ severity }) => severity === "critical").length;
  if (troubles.length === 0) return { tone: "good", words: "All is well" };
  const warnings = troubles.length - critical;
  const counts = [critical > 0 && `${exact(critical)} critical`, warnings > 0 && several(warnings, "warning")];
  return { tone: critical > 0 ? "bad" : "warn", words: counts.filter(Boolean).join(", ") };
}

/** @param {import("./feed.js").Feed} feed */
export function silence({ heardAt, failure, live }) {
  const title = `The gateway has not answered since ${clock(heardAt / 1000)}, ${time((Date.now() - heardAt) / 1000)} ago.`;
  const cause = failure instanceof Refused ? failure.message : "It may be stopped, frozen or out of reach.";
  const caveat = live ? " What is below is from then, and says nothing about now." : "";
  return h("div.notices", h("div.notice.bad", h("p", h("b", title), " ", cause, caveat)));
}

/** @param {Live} live */
export function notices({ troubles, drains, excerpt }) {
  const told = troubles.map((each) => trouble(each, excerpt));
  return [
    told.length > 0 && h("div.notices", fold(told, UNFOLDED_TROUBLES)),
    drains.length > 0 && h("div.notices.drains", fold(drains.map(drain), UNFOLDED_DRAINS)),
  ];
}

/**
 * @param {Trouble} trouble
 * @param {Live["excerpt"]} excerpt
 */
function trouble({ severity, pool, title, cause, mistake }, excerpt) {
  return h(
    severity === "critical" ? "div.notice.bad" : "div.notice.warn",
    h("p", pool === null ? h("b", title) : h("a", { href: link(pool) }, h("b", title)), " ", cause),
    mistake && excerpt.length > 0 && listing(excerpt, mistake),
  );
}

/** @param {Drain} drain */
function drain({ is_safe, statement }) {
  const [tone, words] = is_safe ? ["good", "Drained."] : ["first", "Do not stop yet."];
  return h(`div.notice.${tone}`, h("p", h("b", words), ` ${statement}.`));
}

/**
 * @param {Element[]} list
 * @param {number} unfolded
 */
function fold(list, unfolded) {
  if (list.length <= unfolded + 1) return list;
  const rest = list.slice(unfolded);
  return [...list.slice(0, unfolded), h("details", h("summary", `${exact(rest.length)} more`), rest)];
}
