// Asks what happened to one request, and shows the answer.

import { ask } from "./api.js";
import { byId, field, h } from "./dom.js";

/** @param {string} id */
export async function tell(id) {
  const parts = await ask(`requests/${encodeURIComponent(id)}`).then(story, (error) => [
    h("p.note.bad", error.message),
  ]);
  // A slow answer must not stand under the id of a later click.
  if (field("request").value.trim() !== id.trim()) return;
  byId("story").replaceChildren(...parts);
  byId("lookup").scrollIntoView({ block: "nearest", behavior: "smooth" });
}

/** @param {Story} story */
function story({ story, facts }) {
  const sentences = story.map((sentence) => h("li", sentence));
  return [
    h("ol.steps", sentences),
    h("details", h("summary", "Its line in the access log"), h("pre", h("code", JSON.stringify(facts, null, 2)))),
  ];
}
