// Canvas drawing of the map's layers: grid, points, thumbnails and markers.

import { formatNumber } from "../lib/formatters.js";
import { ANCHOR_FLAG } from "./points.js";

/** @import { Camera } from "./camera.js" */
/** @import { ColourScheme } from "./colour-schemes.js" */
/** @import { Layout } from "./layout.js" */
/** @import { Points } from "./points.js" */
/** @import { ThumbnailCache } from "./thumbnail-cache.js" */

/** @typedef {{x: number, y: number, size: number, label?: string}} Marker */

/** Substitute the value of a CSS custom property, which a canvas cannot resolve. */
const resolveColour = (colour) =>
  colour.replace(/var\((.+)\)/, (_, name) => getComputedStyle(document.body).getPropertyValue(name));

function drawDiamond(context, left, top, size) {
  context.beginPath();
  for (const [deltaX, deltaY] of [
    [0, -1],
    [1, 0],
    [0, 1],
    [-1, 0],
  ])
    context.lineTo(left + deltaX * size, top + deltaY * size);
  context.closePath();
  context.stroke();
  context.fill();
}

/**
 * Draw labelled grid lines at round values, at least 110 pixels apart.
 * @param {CanvasRenderingContext2D} context
 * @param {Camera} camera
 */
export function drawGrid(context, camera) {
  const computeTicks = (centre, scale, pixels) => {
    const minStep = 110 / scale;
    const step = [1, 2, 5, 10]
      .map((multiple) => multiple * 10 ** Math.floor(Math.log10(minStep)))
      .find((multiple) => multiple >= minStep);
    const firstTick = Math.ceil((centre - pixels / 2 / scale) / step);
    return Array.from({ length: Math.ceil(pixels / scale / step) }, (_, i) => (firstTick + i) * step);
  };
  const [xTicks, yTicks] = [
    computeTicks(camera.x, camera.scaleX, camera.width),
    computeTicks(camera.y, camera.scaleY, camera.height),
  ];
  context.fillStyle = resolveColour("var(--subtle)");
  for (const x of xTicks) context.fillRect(Math.round(camera.toScreenX(x)), 0, 1, camera.height);
  for (const y of yTicks) context.fillRect(0, Math.round(camera.toScreenY(y)), camera.width, 1);
  Object.assign(context, { fillStyle: resolveColour("var(--muted)"), font: "11px system-ui, sans-serif" });
  for (const x of xTicks) context.fillText(formatNumber(x), camera.toScreenX(x) + 4, camera.height - 6);
  for (const y of yTicks) context.fillText(formatNumber(y), 6, camera.toScreenY(y) - 4);
}

function drawCircle(context, left, top) {
  context.beginPath();
  context.arc(left, top, 3.5, 0, 2 * Math.PI);
  context.fill();
}

/** Write each placed point as 2 by 2 pixels, which is much faster than one canvas call per point. */
function rasterizePoints(context, { screenXs, screenYs, placedIndices }, colours, getColourIndex) {
  const [width, height] = [context.canvas.width, context.canvas.height].map((size) =>
    Math.ceil(size / devicePixelRatio),
  );
  const image = new ImageData(width + 1, height + 1);
  const pixels = new Uint32Array(image.data.buffer);
  const packedColours = colours.map(
    (hex) => 0xff000000 | parseInt(hex.match(/\w\w/g).reverse().join(""), 16),
  );
  for (const i of placedIndices) {
    const offset = (screenYs[i] | 0) * image.width + (screenXs[i] | 0);
    pixels[offset] =
      pixels[offset + 1] =
      pixels[offset + image.width] =
      pixels[offset + image.width + 1] =
        packedColours[getColourIndex(i)];
  }
  const layer = new OffscreenCanvas(image.width, image.height);
  layer.getContext("2d").putImageData(image, 0, 0);
  context.drawImage(layer, 0, 0);
}

/**
 * Draw placed images as circles, or as pixels in a dense layout, and anchors as diamonds.
 * @param {CanvasRenderingContext2D} context
 * @param {Layout} layout
 * @param {ColourScheme} colourScheme
 */
export function drawPoints(context, layout, { palette, getColourIndex }) {
  const { screenXs, screenYs, anchorIndices, placedIndices, isDense } = layout;
  const colours = palette.map(resolveColour);
  const drawShapes = (indices, drawShape) => {
    for (const i of indices)
      drawShape(
        Object.assign(context, { fillStyle: colours[getColourIndex(i)] }),
        screenXs[i],
        screenYs[i],
        5,
      );
  };
  Object.assign(context, { strokeStyle: resolveColour("var(--panel)"), lineWidth: 2 });
  if (isDense) rasterizePoints(context, layout, colours, getColourIndex);
  else drawShapes(placedIndices, drawCircle);
  drawShapes(anchorIndices, drawDiamond);
}

/**
 * Draw the layout's loaded thumbnails, each with a border in its point's colour.
 * @param {CanvasRenderingContext2D} context
 * @param {Points} points
 * @param {Layout} layout
 * @param {ColourScheme} colourScheme
 * @param {ThumbnailCache} thumbnailCache
 */
export function drawThumbnails(
  context,
  points,
  { screenXs, screenYs, thumbnailIndices, thumbnailSize },
  { palette, getColourIndex },
  thumbnailCache,
) {
  const colours = palette.map(resolveColour);
  Object.assign(context, { strokeStyle: resolveColour("var(--panel)"), lineWidth: 3 });
  for (const i of thumbnailIndices) {
    const image = thumbnailCache.getImage(points.ids[i]);
    if (!image) continue;
    const scale = (thumbnailSize - 4) / Math.max(image.naturalWidth, image.naturalHeight);
    const [width, height] = [image.naturalWidth * scale, image.naturalHeight * scale];
    const [left, top] = [screenXs[i] - width / 2, screenYs[i] - height / 2];
    context.fillStyle = colours[getColourIndex(i)];
    context.beginPath();
    context.roundRect(left - 2, top - 2, width + 4, height + 4, 3);
    context.fill();
    context.drawImage(image, left, top, width, height);
    if (points.flags[i] & ANCHOR_FLAG) drawDiamond(context, left, top, 6);
  }
}

/**
 * Draw each marker as a ring of radius `size` pixels, with its label above.
 * @param {CanvasRenderingContext2D} context
 * @param {Camera} camera
 * @param {Marker[]} markers
 */
export function drawMarkers(context, camera, markers) {
  const [textColour, outlineColour] = ["var(--text)", "var(--panel)"].map(resolveColour);
  Object.assign(context, {
    fillStyle: textColour,
    font: "600 13px system-ui, sans-serif",
    lineJoin: "round",
  });
  for (const { x, y, label, size } of markers) {
    const [left, top] = [camera.toScreenX(x), camera.toScreenY(y)];
    context.beginPath();
    context.arc(left, top, size, 0, 2 * Math.PI);
    Object.assign(context, { strokeStyle: outlineColour, lineWidth: 6 }).stroke();
    if (label) context.strokeText(label, left - context.measureText(label).width / 2, top - size - 7);
    if (label) context.fillText(label, left - context.measureText(label).width / 2, top - size - 7);
    Object.assign(context, { strokeStyle: textColour, lineWidth: 2.5 }).stroke();
  }
}
