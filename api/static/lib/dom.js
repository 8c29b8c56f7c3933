// DOM construction. A string child always becomes a text node and is never parsed as HTML.

/**
 * The element type for a selector such as "div.row".
 * @template {string} Selector
 * @typedef {HTMLElementTagNameMap[(Selector extends `${infer Tag}.${string}` ? Tag : Selector) & keyof HTMLElementTagNameMap]} ElementType
 */

/** Flatten nested arrays and remove falsy children other than 0. */
const flattenChildren = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/**
 * Create an element with the given DOM properties and children.
 * @template {string} Selector
 * @param {Selector} selector A tag name with optional classes, as in "div.row".
 * @param {object} [properties]
 * @param {...unknown} children
 */
export function createElement(selector, properties = {}, ...children) {
  const [tagName, ...classNames] = selector.split(".");
  const element = document.createElement(tagName);
  if (classNames.length) element.className = classNames.join(" ");
  element.append(...flattenChildren(children));
  return /** @type {ElementType<Selector>} */ (Object.assign(element, properties));
}

/**
 * Replace the children of `element`.
 * @param {Element} element
 * @param {...unknown} children
 */
export const setChildren = (element, ...children) => element.replaceChildren(...flattenChildren(children));

const renderedJson = new WeakMap();

/**
 * Render `data` into `element` only if it changed, so that polling preserves focus and selection.
 * @template T
 * @param {Element} element
 * @param {T} data
 * @param {(data: T) => unknown} render
 */
export function renderIfChanged(element, data, render) {
  const json = JSON.stringify(data);
  if (renderedJson.get(element) === json) return;
  renderedJson.set(element, json);
  setChildren(element, render(data));
}
