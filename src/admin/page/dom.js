// Builds and updates elements. A string only ever becomes a text node or an attribute's value, never markup.

/** @typedef {Element | string | false | null} Child */
/** @typedef {Record<string, string | number | boolean | null>} Attributes */

const SVG_TAGS = ["svg", "path"];

/**
 * @param {string} selector A tag with any classes, such as `td.number`.
 * @param {(Attributes | Child | Child[])[]} parts
 */
export function h(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  const namespace = SVG_TAGS.includes(tag) ? "http://www.w3.org/2000/svg" : "http://www.w3.org/1999/xhtml";
  const element = document.createElementNS(namespace, tag);
  element.classList.add(...classes.filter(Boolean));
  for (const part of parts.flat()) {
    if (typeof part === "string" || part instanceof Element) element.append(part);
    else {
      for (const [name, value] of Object.entries(part || {})) {
        if (value !== null && value !== false) element.setAttribute(name, String(value));
      }
    }
  }
  return element;
}

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
/** @param {string} id */
export const field = (id) => /** @type {HTMLInputElement} */ (byId(id));

/** @type {(head: Element[], rows: Element[]) => Element} */
export const table = (head, rows) => h("table", h("thead", h("tr", head)), h("tbody", rows));

/**
 * Touches only what differs, so that focus, selection, scrolling and tooltips outlast an update.
 * @param {Element} parent
 * @param {(Node | false | null)[]} wanted
 */
export function update(parent, wanted) {
  const [present, children] = [[...parent.childNodes], wanted.filter((child) => !!child)];
  children.forEach((child, at) => {
    const old = present[at];
    if (!old) parent.append(child);
    else if (old.isEqualNode(child)) return;
    else if (old instanceof Element && child instanceof Element && old.tagName === child.tagName) {
      // Whether a fold is open is the reader's choice.
      const dropped = old.getAttributeNames().filter((name) => name !== "open" && !child.hasAttribute(name));
      for (const name of dropped) old.removeAttribute(name);
      for (const { name, value } of child.attributes) old.setAttribute(name, value);
      update(old, [...child.childNodes]);
    } else old.replaceWith(child);
  });
  for (const extra of present.slice(children.length)) extra.remove();
}
