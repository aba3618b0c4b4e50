// Asks where a pasted request would go, and shows each target's facts and score.

import { ask } from "./api.js";
import { byId, field, h, table, update } from "./dom.js";
import { clock, exact, host, several } from "./format.js";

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
function explanation({ steps, pool, policy, tokens, refusal, legs }) {
  const summary = `At ${clock(Date.now() / 1000)} · pool ${pool} · ${policy} · about ${exact(tokens)} prompt tokens`;
  return [
    h("div.title", h("h2", "Explanation"), h("p.faint", summary)),
    steps.length > 0 &&
      h(
        "ol.steps",
        steps.map((step) => h(step.startsWith("Warning") ? "li.warn" : "li", step)),
      ),
    refusal !== null && h("p.verdict", `The script is not asked. ${refusal}`),
    ...legs.flatMap(leg),
  ];
}

/** @param {Leg} leg */
function leg({ leg, verdict, script_error, targets }) {
  // The choice comes first, then its nearest rivals, and then those that the script ruled out.
  const best = targets.find(isPicked)?.score ?? 0;
  /** @param {Candidate} target */
  const group = (target) => (isPicked(target) ? 0 : target.ruled_out ? 2 : 1);
  /** @param {Candidate} target */
  const distance = ({ score }) => Math.abs((score ?? best) - best);
  const shown = targets.toSorted((a, b) => group(a) - group(b) || distance(a) - distance(b)).slice(0, MAX_ROWS);
  const facts = Object.keys(targets[0]?.facts ?? {}).filter((name) => name !== "rank");
  const rows = shown.map((target) =>
    h(
      isPicked(target) ? "tr.chosen" : target.ruled_out ? "tr.faint" : "tr",
      h("td", h("code", `${host(target.url)} #${target.facts.rank}`)),
      h("td", outcome(target)),
      h("td.number", h("b", exact(target.score))),
      facts.map((name) => h("td.number", exact(target.facts[name]))),
    ),
  );
  const head = [h("th", "Worker and rank"), h("th", "Outcome"), h("th.number", "Score")];
  return [
    script_error !== null && h("p.note.bad", `The script failed: ${script_error}`),
    h("p.verdict", h("span.tag", leg === "regular" ? "verdict" : leg), verdict),
    ...exclusions(targets),
    h("div.scroll", table([...head, ...facts.map((name) => h("th.number", h("code", name)))], rows)),
    targets.length > shown.length && h("p.note", `${exact(targets.length - shown.length)} more are not shown.`),
  ];
}

/** @param {Candidate} target */
const isPicked = ({ chosen, awaited }) => chosen || awaited === true;

/** @param {Candidate} target */
function outcome({ chosen, awaited, ruled_out }) {
  if (awaited) return "awaited";
  if (chosen) return "chosen";
  return ruled_out ? "ruled out" : "";
}

/**
 * A line for each reason for which targets were ruled out, since the table may not list them.
 * @param {Candidate[]} targets
 */
function exclusions(targets) {
  const reasons = targets.flatMap(({ ruled_out }) => (ruled_out ? [ruled_out] : []));
  return [...new Set(reasons)].map((reason) => {
    const number = reasons.filter((each) => each === reason).length;
    return h("p.note", `${several(number, "target")} ruled out: ${reason}`);
  });
}
