// Asks where a pasted request would go, and shows each target's facts and score.

import { ask } from "./api.js";
import { byId, field, h, table, update } from "./dom.js";
import { exact, host } from "./format.js";

const MAX_ROWS = 32;

/** Gives the box a request for the pool on show, unless something has been typed there. @param {Pool} pool */
export function suggest({ models: [model] }) {
  const messages = JSON.stringify([{ role: "user", content: "Hello" }]);
  const text = `{\n${model ? `  "model": ${JSON.stringify(model)},\n` : ""}  "messages": ${messages}\n}`;
  if (field("body").defaultValue !== text) field("body").defaultValue = text;
}

export async function explain() {
  const headers = field("headers").value.split("\n");
  const pairs = [...["path", "tenant"].map((id) => [id, field(id).value]), ...headers.map((line) => ["header", line])];
  const query = new URLSearchParams(pairs.map(([name, value]) => [name, value.trim()]).filter(([, value]) => value));
  const box = byId("explanation");
  update(box, await ask(`explain?${query}`, field("body").value).then(explanation, failure));
  box.hidden = false;
  box.scrollIntoView({ block: "nearest", behavior: "smooth" });
}

/** @param {Error} error */
const failure = (error) => [h("div.title", h("h2", "No explanation")), h("p.note.bad", error.message)];

/** @param {Explanation} explanation */
function explanation({ pool, policy, tokens, refusal, legs }) {
  const summary = `Pool ${pool} · ${policy} · about ${exact(tokens)} prompt tokens`;
  return [
    h("div.title", h("h2", "Explanation"), h("p.faint", summary)),
    refusal !== null && h("p.verdict", `The script is not asked. ${refusal}`),
    ...legs.flatMap(leg),
  ];
}

/** @param {Leg} leg */
function leg({ leg, verdict, script_error, targets }) {
  // The choice comes first, and then its nearest rivals.
  const best = targets.find((target) => target.chosen)?.score ?? 0;
  /** @param {Candidate} target */
  const distance = ({ chosen, score }) => (chosen ? -1 : Math.abs((score ?? best) - best));
  const shown = targets.toSorted((a, b) => distance(a) - distance(b)).slice(0, MAX_ROWS);
  const facts = [...new Set(["rank", ...Object.keys(targets[0].facts)])];
  const rows = shown.map((target) =>
    h(
      target.chosen ? "tr.chosen" : "tr",
      h("td", h("code", host(target.url))),
      h("td.number", h("b", exact(target.score))),
      facts.map((name) => h("td.number", exact(target.facts[name]))),
    ),
  );
  const head = [h("th", "Worker"), h("th.number", "Score"), ...facts.map((name) => h("th.number", h("code", name)))];
  return [
    script_error !== null && h("p.note.bad", `The script failed: ${script_error}`),
    h("p.verdict", h("span.tag", leg === "regular" ? "verdict" : leg), verdict),
    h("div.scroll", table(head, rows)),
    targets.length > shown.length && h("p.note", `${exact(targets.length - shown.length)} more are not shown.`),
  ];
}
