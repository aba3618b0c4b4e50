// The script in force, and mistakes shown at their lines.

import { h } from "./dom.js";
import { basename } from "./format.js";

/** Every other piece of a line that is split by this is a comment, a string, a keyword, a number or a call. */
const TOKEN =
  /(\/\/.*|"(?:\\.|[^"\\])*"|\b(?:fn|let|const|if|else|for|in|while|return|import|as|switch)\b|\b\d[\d_.]*|\b\w+(?=\())/;
/** @type {[string, RegExp][]} */
const KINDS = [
  ["comment", /^\//],
  ["literal", /^["\d]/],
  ["keyword", /^(fn|let|const|if|else|for|in|while|return|import|as|switch)$/],
];

/**
 * @param {Pool} pool
 * @param {string} script
 */
export function policy({ policy, last_script_error: error }, script) {
  const lines = script.trimEnd().split(/\r?\n/);
  const marked = error?.file === policy ? error : null;
  return [
    h("div.title", h("h2", "Policy in force"), h("p.faint", { title: policy }, basename(policy))),
    listing(
      lines.map((line, at) => [at + 1, line]),
      marked,
    ),
    marked && h("p.note.bad", `${marked.position ? `Line ${marked.position[0]}: ` : ""}${marked.message}`),
  ];
}

/**
 * @param {[number, string][]} lines
 * @param {Diagnostic | null} error
 */
export function listing(lines, error) {
  const [wrong, column] = error?.position ?? [0, 0];
  const rows = lines.map(([number, text]) => {
    if (number !== wrong) return h("div", { "data-line": number }, h("code", highlight(text)));
    const characters = [...text];
    const [before, rest] = [characters.slice(0, Math.max(0, column - 1)), characters.slice(Math.max(0, column - 1))];
    const [, word, after] = /^(\w+|.?)(.*)$/su.exec(rest.join("")) ?? [];
    const code = h("code", highlight(before.join("")), h("mark", word || " "), highlight(after));
    return h("div.wrong", { "data-line": number }, code);
  });
  return h("div.listing", rows);
}

/** @param {string} text */
function highlight(text) {
  /** @param {string} token */
  const kind = (token) => KINDS.find(([, pattern]) => pattern.test(token))?.[0] ?? "call";
  return text.split(TOKEN).map((piece, at) => (at % 2 ? h(`span.${kind(piece)}`, piece) : piece));
}
