// Draws the state of the gateway and of the pool that is selected, and handles the page's controls.

import { hasToken, setToken } from "./api.js";
import { charts } from "./charts.js";
import { byId, field, h, update } from "./dom.js";
import { explain, suggest } from "./explain.js";
import { Feed } from "./feed.js";
import { clock, several, time } from "./format.js";
import { notices, silence, verdict } from "./health.js";
import { models } from "./models.js";
import { figuresOf, link, recoveries, tabs } from "./pools.js";
import { requests } from "./requests.js";
import { policy } from "./script.js";
import { sides } from "./sides.js";
import { tell } from "./story.js";
import { census, targets } from "./targets.js";
import { tenants } from "./tenants.js";

const feed = new Feed(draw, askForToken);
/** @type {string | undefined} */
let sortBy;
/** @type {string | undefined} */
let poolOnShow;

function askForToken() {
  byId("login").hidden = false;
  byId("refused").hidden = !hasToken();
  draw();
  field("token").select();
}

function draw() {
  const { live } = feed;
  const isStale = feed.isStale && byId("login").hidden === true;
  const current = isStale ? undefined : live;
  const headline = isStale ? { tone: "bad", words: "No answer" } : current && verdict(current);
  document.title = headline ? `${headline.words} · shunter` : "shunter";
  document.body.classList.toggle("stale", isStale);
  update(byId("verdict"), headline ? [h(`b.headline.${headline.tone}`, headline.words)] : []);
  update(byId("gateway"), current ? summary(current.status) : []);
  update(byId("notices"), isStale ? [silence(feed)] : current ? notices(current) : []);

  const pool = live?.status.pools.find((each) => link(each.name) === location.hash) ?? live?.status.pools[0];
  byId("main").hidden = !pool;
  if (!live || !pool) return;
  update(byId("pools"), tabs(live, pool, isStale));
  update(byId("models"), models(live.status));
  update(byId("tenants"), tenants(live.status));
  drawPool(live, pool, isStale);
}

/**
 * @param {Live} live
 * @param {Pool} pool
 * @param {boolean} isStale
 */
function drawPool(live, pool, isStale) {
  if (pool.name !== poolOnShow) {
    poolOnShow = pool.name;
    field("filter").value = "";
    field("pause").checked = false;
  }
  const activity = live.activity[pool.name];
  const points = [...feed.past, live.present].map((point) => figuresOf(point, pool.name));
  const asOf = isStale ? `As of ${clock(feed.heardAt / 1000)}: ` : "";
  update(byId("charts"), charts(points, feed.now, isStale));
  update(byId("sides"), activity.sides ? sides(activity.sides) : []);
  update(byId("census"), [new Text(asOf + census(pool, live.drains))]);
  update(byId("targets"), targets(pool, live, { filter: field("filter").value, sortBy, isStale }));
  update(byId("recoveries"), [new Text(asOf + recoveries(pool, activity))]);
  update(byId("policy"), policy(pool, activity.script));
  if (!field("pause").checked) {
    const list = field("slowest").checked ? activity.slowest : activity.latest;
    update(byId("requests"), [requests(list, live.present.at - live.status.uptime_seconds)]);
  }
  suggest(pool);
}

/** @param {Status} status */
function summary({ open_requests, reloads, uptime_seconds, version }) {
  const facts = [several(open_requests, "open request"), several(reloads.succeeded, "reload")];
  return [...facts, `up ${time(uptime_seconds)}`, `v${version}`].map((fact) => h("span", fact));
}

/** @type {(id: string, act: () => void) => void} */
const onSubmit = (id, act) =>
  byId(id).addEventListener("submit", (event) => {
    event.preventDefault();
    act();
  });

onSubmit("login", () => {
  setToken(field("token").value);
  byId("login").hidden = true;
  feed.heardAt = Date.now();
  feed.poll();
});
onSubmit("explain", explain);
onSubmit("lookup", () => tell(field("request").value.trim()));
byId("requests").addEventListener("click", ({ target }) => {
  const id = /** @type {Element} */ (target).closest("tr")?.dataset.id;
  if (id === undefined) return;
  field("request").value = id;
  tell(id);
});
byId("targets").addEventListener("click", ({ target }) => {
  const { sort, url } = /** @type {HTMLElement} */ (target).dataset;
  if (sort) sortBy = sort === sortBy ? undefined : sort;
  if (url) field("filter").value = url;
  draw();
});
for (const id of ["latest", "slowest"]) {
  byId(id).addEventListener("change", () => {
    field("pause").checked = false;
    draw();
  });
}
byId("filter").addEventListener("input", draw);
addEventListener("hashchange", draw);
// A tab that comes back from sleep must not show its last answer as the present.
document.addEventListener("visibilitychange", draw);
feed.poll();
