// A model's placements on two axes, as typed arrays. docs/page.md specifies the binary format.

import { sendRequest } from "../lib/api.js";

/** @import { Coordinates, MapInfo } from "../lib/api-types.js" */
/** @import { CollectionClient } from "../lib/api.js" */

/**
 * @typedef {object} Points
 * @property {number} length The length of each array.
 * @property {number} total The number of placements that the model has.
 * @property {number} stableId The API's `settled`: new placements have greater ids.
 * @property {Record<string, any>} query The query parameters that produced these points.
 * @property {Float64Array} ids
 * @property {Float64Array} x
 * @property {Float64Array} y
 * @property {Float32Array} radius
 * @property {Float32Array} novelty
 * @property {Uint8Array} flags A bit mask of ANCHOR_FLAG and TAGGED_FLAG.
 */

export const ANCHOR_FLAG = 1;
export const TAGGED_FLAG = 2;
const COLUMNS = Object.entries({
  ids: Float64Array,
  x: Float64Array,
  y: Float64Array,
  radius: Float32Array,
  novelty: Float32Array,
  flags: Uint8Array,
});

/**
 * Fetch and decode the points for a model, two axis numbers and an optional tag.
 * @param {CollectionClient} collection
 * @param {Record<string, any>} query
 * @returns {Promise<Points>}
 */
export async function fetchPoints(collection, query) {
  const buffer = await (await sendRequest("GET", collection.getUrl("map/points", query))).arrayBuffer();
  const [length, total, stableId] = new Float64Array(buffer, 0, 3);
  const points = /** @type {Points} */ ({ length, total, stableId, query });
  let offset = 3 * Float64Array.BYTES_PER_ELEMENT;
  for (const [name, ArrayType] of COLUMNS) {
    points[name] = new ArrayType(buffer, offset, length);
    offset += points[name].byteLength;
  }
  return points;
}

/**
 * Return `points` updated with later placements. Return the same object if nothing changed.
 * @param {CollectionClient} collection
 * @param {Points} points
 * @returns {Promise<Points>}
 */
export async function refreshPoints(collection, points) {
  const { query, stableId } = points;
  const recentPoints = await fetchPoints(collection, { ...query, after: stableId });
  const stableCount = points.ids.findLastIndex((id) => id <= stableId) + 1;
  // Only a removed or retried image changes the points with ids up to stableId.
  if (stableCount + recentPoints.length !== recentPoints.total) return fetchPoints(collection, query);
  if (
    recentPoints.total === points.length &&
    recentPoints.ids.every((id, i) => id === points.ids[stableCount + i])
  ) {
    return Object.assign(points, { stableId: recentPoints.stableId });
  }
  const mergedPoints = { ...recentPoints, length: recentPoints.total, query };
  for (const [name, ArrayType] of COLUMNS) {
    mergedPoints[name] = new ArrayType(mergedPoints.length);
    mergedPoints[name].set(points[name].subarray(0, stableCount));
    mergedPoints[name].set(recentPoints[name], stableCount);
  }
  return mergedPoints;
}

/**
 * Return the map's axes in the order of their numbers: the dimensions, then the projection.
 * @param {MapInfo} mapInfo
 * @returns {{label: string, project: (coordinates: Coordinates) => number}[]}
 */
export function listAxes({ dimensions, projection }) {
  const createProjectedAxis = ({ label, origin, direction }) => ({
    label,
    project: (coordinates) =>
      dimensions.reduce((sum, name, i) => sum + (coordinates[name] - origin[i]) * direction[i], 0),
  });
  return [
    ...dimensions.map((label) => ({ label, project: (coordinates) => coordinates[label] })),
    ...projection.map(createProjectedAxis),
  ];
}

/**
 * Return the numbers of the axes to display initially.
 * @param {MapInfo} mapInfo
 */
export const getDefaultAxes = ({ axes }) => ({ x: axes[0], y: axes.at(-1) });
