// Screen positions, viewport culling, thumbnail selection and hit testing.

import { ANCHOR_FLAG } from "./points.js";

/** @import { Camera } from "./camera.js" */
/** @typedef {ReturnType<typeof computeLayout>} Layout */
/** @import { Points } from "./points.js" */

const DENSE_POINT_COUNT = 2000;

/**
 * Return every point's screen position, the indices of the visible points, and those that get a thumbnail.
 * @param {Points} points
 * @param {Camera} camera
 * @param {boolean} showThumbnails
 */
export function computeLayout(points, camera, showThumbnails) {
  const { width, height } = camera;
  const [screenXs, screenYs] = [new Float32Array(points.length), new Float32Array(points.length)];
  const [anchorIndices, placedIndices] = [[], []];
  for (let i = 0; i < points.length; i++) {
    const screenX = (screenXs[i] = camera.toScreenX(points.x[i]));
    const screenY = (screenYs[i] = camera.toScreenY(points.y[i]));
    if (screenX >= 0 && screenY >= 0 && screenX < width && screenY < height)
      (points.flags[i] & ANCHOR_FLAG ? anchorIndices : placedIndices).push(i);
  }
  const visibleIndices = anchorIndices.concat(placedIndices);
  const isDense = visibleIndices.length > DENSE_POINT_COUNT;
  const thumbnailSize = visibleIndices.length > 60 ? 40 : 48;
  // In a dense layout, gaps between thumbnails keep the points' colours visible.
  const minSpacing = isDense ? 2.2 * thumbnailSize : thumbnailSize;
  const thumbnailIndices = showThumbnails
    ? selectSpacedPoints(visibleIndices, screenXs, screenYs, minSpacing, width)
    : [];
  return {
    screenXs,
    screenYs,
    anchorIndices,
    placedIndices,
    visibleIndices,
    isDense,
    thumbnailSize,
    thumbnailIndices,
  };
}

/** Greedily select indices at least `minSpacing` pixels apart, using a grid with at most one point per cell. */
function selectSpacedPoints(indices, screenXs, screenYs, minSpacing, width) {
  const columnCount = Math.ceil(width / minSpacing) + 2;
  const neighbourOffsets = [0, -1, 1].flatMap((row) =>
    [0, -1, 1].map((column) => row * columnCount + column),
  );
  const cells = new Map();
  for (const i of indices) {
    const cell = Math.floor(screenYs[i] / minSpacing) * columnCount + Math.floor(screenXs[i] / minSpacing);
    const hasCollision = (offset) => {
      const otherIndex = cells.get(cell + offset);
      return (
        otherIndex !== undefined &&
        Math.abs(screenXs[otherIndex] - screenXs[i]) < minSpacing &&
        Math.abs(screenYs[otherIndex] - screenYs[i]) < minSpacing
      );
    };
    if (!neighbourOffsets.some(hasCollision)) cells.set(cell, i);
  }
  return [...cells.values()];
}

/**
 * Return the index of the thumbnail at a pixel, or else of the nearest point within `maxDistance` pixels.
 * @param {Layout} layout
 * @param {number} screenX
 * @param {number} screenY
 * @param {number} maxDistance
 * @returns {number | undefined}
 */
export function findPointAt(
  { screenXs, screenYs, visibleIndices, thumbnailIndices, thumbnailSize },
  screenX,
  screenY,
  maxDistance,
) {
  const getDistance = (i) => Math.max(Math.abs(screenXs[i] - screenX), Math.abs(screenYs[i] - screenY));
  let nearestIndex = thumbnailIndices.find((i) => getDistance(i) <= thumbnailSize / 2);
  if (nearestIndex !== undefined) return nearestIndex;
  for (const i of visibleIndices)
    if (getDistance(i) < maxDistance) [nearestIndex, maxDistance] = [i, getDistance(i)];
  return nearestIndex;
}
