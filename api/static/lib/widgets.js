// User interface components that several views share.

import { createElement } from "./dom.js";

/** @import { CollectionClient } from "./api.js" */

/** The unit vector of each arrow key, in screen coordinates. */
export const ARROW_DIRECTIONS = {
  ArrowLeft: [-1, 0],
  ArrowRight: [1, 0],
  ArrowUp: [0, -1],
  ArrowDown: [0, 1],
};

let nextFieldId = 0;

/**
 * Wrap `control` with a label, and assign it a unique id.
 * @param {string} label
 * @param {HTMLElement} control
 */
export function createField(label, control) {
  control.id = `field-${nextFieldId++}`;
  return createElement("div.field", {}, createElement("label", { htmlFor: control.id }, label), control);
}

const createOptions = (pairs) => pairs.map(([value, text]) => createElement("option", { value }, text));

/**
 * Create a drop-down list.
 * @param {(string | number)[][]} pairs The value and text of each option.
 * @param {object} [properties]
 */
export const createSelect = (pairs, properties) => createElement("select", properties, createOptions(pairs));

/**
 * Turn `input` into a checkbox and wrap it with a label.
 * @param {string} label
 * @param {HTMLInputElement} input
 */
export const createCheckbox = (label, input) =>
  createElement("label.checkbox", {}, Object.assign(input, { type: "checkbox" }), label);

/**
 * Create a paragraph of secondary text.
 * @param {...unknown} text
 */
export const createNote = (...text) => createElement("p.note", {}, text);

/**
 * Create a section with a heading.
 * @param {string} title
 * @param {...unknown} children
 */
export const createPanel = (title, ...children) =>
  createElement("section.panel", {}, createElement("h2", {}, title), children);

/**
 * Create a placeholder for missing content, with a link if `href` is given.
 * @param {string} title
 * @param {string} text
 * @param {string} [href]
 * @param {string} [linkText]
 */
export const createEmptyState = (title, text, href, linkText) =>
  createElement(
    "div.empty-state",
    {},
    createElement("h2", {}, title),
    createElement("p", {}, text),
    href && createElement("a.button.primary", { href }, linkText),
  );

/**
 * Create the placeholder for a view that requires images.
 * @param {CollectionClient} collection
 */
export const createNoImagesState = (collection) =>
  createEmptyState(
    "No images yet",
    "This collection is empty.",
    collection.getViewLink("overview"),
    "Add images",
  );

/**
 * Create the placeholder for a view that requires a model.
 * @param {CollectionClient} collection
 */
export const createNoModelState = (collection) =>
  createEmptyState(
    "No model yet",
    "Add images, then pin some, ask people about them or import a table, and train.",
    collection.getViewLink("overview"),
    "Go to the overview",
  );

/**
 * Create a list of named values.
 * @param {string[][]} pairs
 */
export const createDescriptionList = (pairs) =>
  createElement(
    "dl.description-list",
    {},
    pairs.map(([name, value]) =>
      createElement("div", {}, createElement("dt", {}, name), createElement("dd", {}, value)),
    ),
  );

/**
 * Create a scrollable table.
 * @param {string} label The accessible name.
 * @param {string[]} headings
 * @param {unknown[][]} rows
 */
export function createTable(label, headings, rows) {
  const head = createElement(
    "thead",
    {},
    createElement(
      "tr",
      {},
      headings.map((text) => createElement("th", { scope: "col" }, text)),
    ),
  );
  const body = createElement(
    "tbody",
    {},
    rows.map((row) =>
      createElement(
        "tr",
        {},
        row.map((cell) => createElement("td", {}, cell)),
      ),
    ),
  );
  return createElement("div.scroll-container", {}, createElement("table", { ariaLabel: label }, head, body));
}

/**
 * Create a button with an image's thumbnail and name.
 * @param {CollectionClient} collection
 * @param {string} name
 * @param {object} properties
 * @param {string} [caption]
 */
export const createTile = (collection, name, properties, caption) =>
  createElement(
    "button.tile",
    { type: "button", title: name, ...properties },
    createElement("img", {
      loading: "lazy",
      alt: "",
      draggable: false,
      src: collection.getThumbnailUrl(name),
    }),
    createElement("span", {}, name),
    caption && createElement("span.note", {}, caption),
  );

/**
 * Create a form that calls `onSubmit` instead of navigating.
 * @param {() => unknown} onSubmit
 * @param {...unknown} children
 */
export function createForm(onSubmit, ...children) {
  const onsubmit = (event) => {
    event.preventDefault();
    onSubmit();
  };
  return createElement("form.stack", { onsubmit }, children);
}
