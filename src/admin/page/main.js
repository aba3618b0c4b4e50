// Asks the gateway for its state each second, and draws the pool that is selected.

import { ask, hasToken, Refused, setToken } from "./api.js";
import { charts } from "./charts.js";
import { decisions } from "./decisions.js";
import { byId, field, h, update } from "./dom.js";
import { explain, suggest } from "./explain.js";
import { place, several, time } from "./format.js";
import { History } from "./history.js";
import { listing, policy } from "./script.js";
import { census, targets } from "./targets.js";

const POLL_MS = 1000;

/** @type {Live | undefined} */
let live;
/** @type {Map<string, History>} */
let histories = new Map();
/** Why the last poll failed, if it did. */
let outage = "";
/** @type {string | undefined} */
let sortBy;

async function poll() {
  try {
    record(await ask("live"));
    outage = "";
  } catch (error) {
    if (error instanceof Refused && error.status === 401) return askForToken();
    outage = error instanceof Refused ? error.message : "The gateway does not answer.";
  }
  setTimeout(poll, POLL_MS);
  draw();
}

function askForToken() {
  live = undefined;
  draw();
  byId("login").hidden = false;
  byId("refused").hidden = !hasToken();
  field("token").select();
}

/** @param {Live} latest */
function record(latest) {
  const { uptime_seconds: at, reloads, pools } = latest.status;
  // After an outage this may be another process, whose totals started again.
  const known = outage || at < (live?.status.uptime_seconds ?? 0) ? undefined : histories;
  histories = new Map(pools.map(({ name }) => [name, known?.get(name) ?? new History()]));
  for (const pool of pools) {
    histories.get(pool.name)?.add({ at, reloads: reloads.succeeded, pool, activity: latest.activity[pool.name] });
  }
  live = latest;
}

/** @param {Pool} pool */
const link = (pool) => `#${encodeURIComponent(pool.name)}`;

function draw() {
  const pools = live?.status.pools ?? [];
  const pool = pools.find((each) => link(each) === location.hash) ?? pools[0];
  const history = histories.get(pool?.name);
  document.body.classList.toggle("stale", outage !== "");
  byId("main").hidden = !history;
  update(byId("notices"), [outage !== "" && notice("bad", outage, "Trying again each second."), ...notices()]);
  update(
    byId("pools"),
    pools.map((each) => tab(each, each === pool)),
  );
  update(byId("gateway"), live ? summary(live.status) : []);
  if (!live || !history) return;

  const activity = live.activity[pool.name];
  update(byId("charts"), charts(history.points));
  update(byId("census"), [new Text(census(pool))]);
  update(byId("targets"), targets(pool, history, field("filter").value, sortBy));
  update(byId("policy"), policy(pool, activity.script, history.isFailing));
  if (!field("pause").checked) update(byId("decisions"), [decisions(activity.decisions, live.status.uptime_seconds)]);
  suggest(pool);
}

/** @type {(pool: Pool, isCurrent: boolean) => Element} */
function tab(pool, isCurrent) {
  const isWhole = pool.targets.every(({ state }) => state !== "down" && state !== "ejected");
  const [tone, title] = !pool.ready ? ["bad", "Not ready"] : isWhole ? ["good", "Ready"] : ["warn", "Partly down"];
  return h("a", { href: link(pool), title, "aria-current": isCurrent && "page" }, h(`i.dot.${tone}`), pool.name);
}

/** @param {Status} status */
function summary({ open_requests, reloads, uptime_seconds, version }) {
  const facts = [several(open_requests, "open request"), several(reloads.succeeded, "reload")];
  return [...facts, `up ${time(uptime_seconds)}`, `v${version}`].map((fact) => h("span", fact));
}

/** @type {(tone: string, title: string, text: string, ...more: import("./dom.js").Child[]) => Element} */
const notice = (tone, title, text, ...more) => h(`div.notice.${tone}`, h("p", h("b", title), " ", text), more);

/** @param {Pool} pool */
function fullCaches({ name, waiting_for_room }) {
  const text = `Waiting for room: ${several(waiting_for_room, "request")}. More workers would let them in.`;
  return notice("warn", `The caches of pool ${name} are full.`, text);
}

function notices() {
  if (!live) return [];
  const { reloads, needs_restart, stopping, pools } = live.status;
  const { error } = reloads;
  return [
    error &&
      notice(
        "bad",
        "The last reload was refused.",
        "The version before it is still in force.",
        h("p", h("code", `${place(error)}: ${error.message}`)),
        live.excerpt.length > 0 && listing(live.excerpt, error),
      ),
    needs_restart && notice("warn", "[server] has changed.", "That takes a restart. The rest is in force."),
    ...pools.flatMap(({ name, discovery_errors }) =>
      discovery_errors.map((fault) => notice("warn", `Discovery has a fault in pool ${name}.`, fault)),
    ),
    ...pools.filter((pool) => pool.waiting_for_room > 0).map(fullCaches),
    pools.some((pool) => pool.gateways === 0) &&
      notice("warn", "The replicas' store is out of reach.", "This gateway routes by what it sees itself."),
    stopping && notice("warn", "The gateway is stopping.", "It exits once its open requests have ended."),
  ];
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  setToken(field("token").value);
  byId("login").hidden = true;
  poll();
});
byId("explain").addEventListener("submit", (event) => {
  event.preventDefault();
  explain();
});
byId("targets").addEventListener("click", ({ target }) => {
  const { sort, url } = /** @type {HTMLElement} */ (target).dataset;
  if (sort) sortBy = sort === sortBy ? undefined : sort;
  if (url) field("filter").value = url;
  draw();
});
byId("filter").addEventListener("input", draw);
addEventListener("hashchange", () => {
  field("pause").checked = false;
  draw();
});
poll();
