// The Map view: the scatter plot, and a sidebar with the details of the selected image.

import { buildFormData } from "../lib/api.js";
import { createElement, setChildren } from "../lib/dom.js";
import { formatCount, formatNumber, formatPercent } from "../lib/formatters.js";
import { createLoader, createNotice } from "../lib/notices.js";
import {
  createCheckbox,
  createDescriptionList,
  createEmptyState,
  createField,
  createNoModelState,
  createNote,
  createSelect,
  createTile,
} from "../lib/widgets.js";
import { createColourScheme } from "../map/colour-schemes.js";
import { Plot } from "../map/plot.js";
import { fetchPoints, getDefaultAxes, listAxes, refreshPoints } from "../map/points.js";

/** @import { Status, ImageInfo } from "../lib/api-types.js" */
/** @import { CollectionClient } from "../lib/api.js" */

const TAG_PREFIX = "tag:";

/**
 * Render the Map view into `root`. Return the poll callback, which adds new placements.
 * @param {HTMLElement} root
 * @param {CollectionClient} collection
 * @param {Status} status
 */
export async function mountMapView(root, collection, status) {
  if (!status.model) return setChildren(root, createNoModelState(collection));
  setChildren(root, createNotice("busy", "Loading the map…"));
  const mapInfo = await collection.getJson("map", { model: status.model.number });
  const axes = listAxes(mapInfo);
  let points = await fetchPoints(collection, { model: mapInfo.model, ...getDefaultAxes(mapInfo) });
  let selectedPlacement, latestQuery;

  const createAxisSelect = (value) =>
    createSelect(
      axes.map(({ label }, axisNumber) => [axisNumber, label]),
      { value, onchange: reloadPoints },
    );
  const [xSelect, ySelect] = [createAxisSelect(points.query.x), createAxisSelect(points.query.y)];
  const tagOptions = (status.tagger?.held_out ?? []).map(({ tag }) => [TAG_PREFIX + tag, `Tag: ${tag}`]);
  const colourSelect = createSelect(
    [["origin", "Origin"], ["radius", "Radius"], ["novelty", "Novelty"], ...tagOptions],
    {
      onchange: () => (colourSelect.value.startsWith(TAG_PREFIX) ? reloadPoints() : renderPoints()),
    },
  );
  const thumbnailsCheckbox = createElement("input", {
    checked: true,
    onchange: () => plot.updateScene({ showThumbnails: thumbnailsCheckbox.checked }),
  });
  const [legend, progress] = [createElement("div.legend.note"), createElement("div")];
  const sidebar = createElement("aside.panel", { ariaLabel: "Chosen image" });
  const [loadSidebar, loadPoints] = [createLoader(sidebar), createLoader(progress)];
  const plot = new Plot(collection, (index) => selectImage(`map/images/${points.ids[index]}`));

  function renderPoints() {
    const colourScheme = createColourScheme(points, colourSelect.value);
    plot.updateScene({ points, colourScheme });
    const anchorLegendEntry = colourSelect.value !== "origin" && createElement("span", {}, "◆ Anchor");
    setChildren(
      legend,
      colourScheme.legend,
      anchorLegendEntry,
      createElement("span", {}, `${formatCount(points.length, "image")}, model ${mapInfo.model}`),
    );
    updateMarker();
  }

  function updateMarker() {
    const [x, y] = [points.query.x, points.query.y].map(
      (axisNumber) => selectedPlacement && axes[axisNumber].project(selectedPlacement.coordinates),
    );
    plot.setMarkers(selectedPlacement ? [{ x, y, size: 36 }] : []);
  }

  function reloadPoints() {
    const tag = colourSelect.value.startsWith(TAG_PREFIX)
      ? colourSelect.value.slice(TAG_PREFIX.length)
      : null;
    const query = (latestQuery = {
      model: mapInfo.model,
      x: Number(xSelect.value),
      y: Number(ySelect.value),
      tag,
    });
    const applyPoints = (newPoints) => {
      if (query !== latestQuery) return;
      const axesChanged = query.x !== points.query.x || query.y !== points.query.y;
      points = newPoints;
      renderPoints();
      if (axesChanged) plot.fitToPoints();
    };
    loadPoints("Loading…", fetchPoints(collection, query).then(applyPoints));
  }

  function selectImage(path) {
    const renderDetails = (image) => {
      selectedPlacement = image.placement;
      updateMarker();
      return createImageDetails(collection, image, (name) =>
        selectImage(`images/${encodeURIComponent(name)}`),
      );
    };
    loadSidebar("Loading…", collection.getJson(path).then(renderDetails));
  }

  const controls = [
    createField("Across", xSelect),
    createField("Up", ySelect),
    createField("Colour", colourSelect),
    createCheckbox("Thumbnails", thumbnailsCheckbox),
  ];
  setChildren(
    sidebar,
    createEmptyState(
      "Choose an image",
      "Click one for its coordinates, neighbours and heat map. Drag to pan, and scroll to zoom.",
    ),
  );
  const warning = mapInfo.warning && createNotice("warning", mapInfo.warning);
  setChildren(
    root,
    warning,
    createElement("div.row.toolbar", {}, controls, progress, legend),
    createElement("div.with-sidebar", {}, plot.element, sidebar),
  );
  renderPoints();
  plot.fitToPoints();

  return async () => {
    const previousPoints = points;
    const refreshedPoints = await refreshPoints(collection, previousPoints);
    if (points !== previousPoints || refreshedPoints === previousPoints) return;
    points = refreshedPoints;
    renderPoints();
  };
}

/**
 * Return the sidebar's content for an image: placement, tags, neighbours and heat map.
 * @param {CollectionClient} collection
 * @param {ImageInfo} imageInfo
 * @param {(name: string) => void} onSelectImage
 */
function createImageDetails(collection, { image: name, placement, tags, cause }, onSelectImage) {
  const header = [
    createElement("h2", {}, name),
    createElement("img.image-preview", { src: collection.getThumbnailUrl(name), alt: "" }),
  ];
  if (!placement) return [header, createNote(cause ?? "It is not placed yet.")];
  const dimensions = Object.keys(placement.coordinates);
  return [
    header,
    createDescriptionList([
      ["Origin", placement.origin === "anchor" ? "Anchor" : "Placed"],
      ["Radius", formatNumber(placement.radius)],
      ["Novelty", formatPercent(placement.novelty)],
      ...(tags ? [["Tags", tags.tags.join(", ") || "None"]] : []),
    ]),
    createElement("h3", {}, "Coordinates"),
    createDescriptionList(
      dimensions.map((dimension) => [dimension, formatNumber(placement.coordinates[dimension])]),
    ),
    createElement("h3", {}, "Neighbours"),
    createNeighbourList(collection, name, onSelectImage),
    createHeatMap(collection, name, dimensions),
  ];
}

function createNeighbourList(collection, name, onSelectImage) {
  const element = createElement("div");
  const createNeighbourTile = ({ image, distance }) =>
    createTile(collection, image, { onclick: () => onSelectImage(image) }, formatNumber(distance));
  const searchPromise = collection.getJson(`neighbours/${encodeURIComponent(name)}`, { k: 6 });
  createLoader(element)(
    "Searching…",
    searchPromise.then((result) =>
      createElement("div.tiles", {}, result.neighbours.map(createNeighbourTile)),
    ),
  );
  return element;
}

function createHeatMap(collection, name, dimensions) {
  const element = createElement("div");
  const loadContent = createLoader(element);
  const createImage = ({ png }) =>
    createElement("img.heat-map", { src: `data:image/png;base64,${png}`, alt: `Heat map of ${name}` });
  const loadHeatMap = () =>
    loadContent(
      "Drawing…",
      collection
        .postRequest("explain", buildFormData({ name, dimension: targetSelect.value || null, draw: true }))
        .then(createImage),
    );
  const targetSelect = createSelect(
    [["", "Its position"], ...dimensions.map((dimension) => [dimension, dimension])],
    { onchange: loadHeatMap },
  );
  loadHeatMap();
  return [createField("Heat map of", targetSelect), element];
}
