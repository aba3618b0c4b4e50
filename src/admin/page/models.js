// Each model's name, and where its requests go.

import { h, table } from "./dom.js";
import { percent } from "./format.js";

/** @param {Status} status */
export function models({ models, pools }) {
  const taken = new Set(models.map(({ name }) => name));
  const own = [...new Set(pools.flatMap((pool) => pool.models))].filter((name) => !taken.has(name));
  const named = models.map(({ name, routes, fallbacks }) =>
    row(
      name,
      routes.map((it) => place(`${routes.length > 1 ? `${percent(it.share)} to ` : ""}${destination(it)}`, it.ready)),
      fallbacks.map((it) => place(destination(it), it.ready)),
    ),
  );
  const direct = own.map((name) => {
    const serving = pools.filter((pool) => pool.models.includes(name));
    return row(
      name,
      serving.map((pool) => place(`pool ${pool.name}`, pool.ready)),
      [],
    );
  });
  const head = ["Name", "Goes to", "Falls back to"].map((title) => h("th", title));
  const rows = [...named, ...direct];
  return [
    h("div.title", h("h2", "Models")),
    rows.length > 0 ? h("div.scroll.wrap", table(head, rows)) : h("p.note", "No worker has listed a model yet."),
  ];
}

/** @param {Destination} destination */
const destination = ({ model, pool }) => `${model} in pool ${pool}`;

/** @type {(words: string, isReady: boolean) => Element} */
const place = (words, isReady) => h("div", words, !isReady && h("span.tag.bad", "no worker"));

/** @type {(name: string, routes: Element[], fallbacks: Element[]) => Element} */
const row = (name, routes, fallbacks) => h("tr", h("td", h("code", name)), h("td", routes), h("td", fallbacks));
