// The mappings from a point's attributes to its colour.

import { createElement } from "../lib/dom.js";
import { formatNumber } from "../lib/formatters.js";
import { ANCHOR_FLAG, TAGGED_FLAG } from "./points.js";

/** @typedef {{palette: string[], legend: unknown[], getColourIndex: (pointIndex: number) => number}} ColourScheme */
/** @import { Points } from "./points.js" */

// Viridis without its extremes, which have too little contrast with a dark or a light background.
const GRADIENT_COLOURS = ["#5b4a9e", "#3f64a8", "#2c7f9e", "#21988c", "#35b179", "#74c655", "#c2cf2b"];

function createSwatch(selector, background) {
  const element = createElement(selector);
  element.style.background = background;
  return element;
}

const createLegendEntry = (colour, text) => createElement("span", {}, createSwatch("i", colour), text);

/** Colour the points that have `flag` with `palette[1]`, and the others with `palette[0]`. */
function createFlagScheme(points, flag, palette, labels) {
  const legend = [createLegendEntry(palette[1], labels[1]), createLegendEntry(palette[0], labels[0])];
  return { palette, legend, getColourIndex: (i) => (points.flags[i] & flag ? 1 : 0) };
}

/** Colour `values` by equal bins from 0 to `maxValue`. NaN gets the error colour. */
function createGradientScheme(values, maxValue, missingLabel) {
  const gradient = createElement(
    "span",
    {},
    "0",
    createSwatch("i.gradient", `linear-gradient(90deg, ${GRADIENT_COLOURS})`),
    formatNumber(maxValue),
  );
  const getBinIndex = (value) =>
    Math.min(GRADIENT_COLOURS.length - 1, Math.floor((GRADIENT_COLOURS.length * value) / (maxValue || 1)));
  return {
    palette: [...GRADIENT_COLOURS, "var(--error)"],
    legend: [gradient, missingLabel && createLegendEntry("var(--error)", missingLabel)],
    getColourIndex: (i) => (Number.isNaN(values[i]) ? GRADIENT_COLOURS.length : getBinIndex(values[i])),
  };
}

/**
 * Return the colour scheme for an attribute.
 * @param {Points} points
 * @param {string} [attribute] "origin", "novelty" or "radius". Any other value selects the tag in `points.query`.
 * @returns {ColourScheme}
 */
export function createColourScheme(points, attribute = "origin") {
  if (attribute === "origin")
    return createFlagScheme(points, ANCHOR_FLAG, ["var(--placed)", "var(--anchor)"], ["Placed", "Anchor"]);
  if (attribute === "novelty") return createGradientScheme(points.novelty, 1);
  if (attribute === "radius") {
    return createGradientScheme(
      points.radius,
      points.radius.reduce((max, radius) => (radius > max ? radius : max), 0),
      "Too unlike to say",
    );
  }
  return createFlagScheme(
    points,
    TAGGED_FLAG,
    ["var(--neutral)", "var(--success)"],
    ["Others", points.query.tag],
  );
}
