// The Search view: nearest neighbours of an uploaded image, refined by the results that the user selects.

import { buildFormData } from "../lib/api.js";
import { createElement, setChildren } from "../lib/dom.js";
import { createDropZone } from "../lib/drop-zone.js";
import { formatNumber } from "../lib/formatters.js";
import { createLoader, createNotice } from "../lib/notices.js";
import {
  createField,
  createNoModelState,
  createNote,
  createPanel,
  createSelect,
  createTile,
} from "../lib/widgets.js";
import { createColourScheme } from "../map/colour-schemes.js";
import { Plot } from "../map/plot.js";
import { fetchPoints, getDefaultAxes, listAxes } from "../map/points.js";

/** @import { Status } from "../lib/api-types.js" */
/** @import { CollectionClient } from "../lib/api.js" */

/**
 * Render the Search view into `root`.
 * @param {HTMLElement} root
 * @param {CollectionClient} collection
 * @param {Status} status
 */
export async function mountSearchView(root, collection, status) {
  if (!status.model) return setChildren(root, createNoModelState(collection));
  setChildren(root, createNotice("busy", "Loading the models…"));
  const formatModelLabel = ({ number, recipe, state }) =>
    `${number}: ${recipe} (${state === "active" ? state : "anchors only"})`;
  const modelSelect = createSelect(
    (await collection.listModels()).map((model) => [model.number, formatModelLabel(model)]),
    {
      value: status.model.number,
      onchange: () => {
        axesPromise = loadMap();
        restartSearch();
      },
    },
  );
  const [preview, results, caption] = [
    createElement("div"),
    createElement("div.stack", { ariaLive: "polite" }),
    createElement("div"),
  ];
  const [loadResults, loadCaption] = [createLoader(results), createLoader(caption)];
  const plot = new Plot(collection);
  const closerNames = new Set();
  let axesPromise = loadMap();
  let file, initialMarker, latestRequest;

  /** Load and display the selected model's points. Resolve to the plot's two axes. */
  function loadMap() {
    const model = modelSelect.value;
    const loadPromise = collection.getJson("map", { model }).then(async (mapInfo) => {
      const points = await fetchPoints(collection, { model, ...getDefaultAxes(mapInfo) });
      const [xAxis, yAxis] = [points.query.x, points.query.y].map((number) => listAxes(mapInfo)[number]);
      if (model === modelSelect.value) {
        plot.updateScene({ points, colourScheme: createColourScheme(points), markers: [] });
        plot.fitToPoints();
      }
      return { xAxis, yAxis };
    });
    loadCaption(
      "Loading the map…",
      loadPromise.then(({ xAxis, yAxis }) => createNote(`Across: ${xAxis.label}. Up: ${yAxis.label}.`)),
    );
    return loadPromise;
  }

  function restartSearch() {
    closerNames.clear();
    initialMarker = null;
    if (file) runSearch();
  }

  async function runSearch(focusedName) {
    const request = (latestRequest = buildFormData({
      file,
      model: modelSelect.value,
      closer: [...closerNames],
    }));
    await loadResults("Searching…", fetchResults(request));
    [...results.querySelectorAll("button")]
      .find((button) => button.matches(".tile") && button.title === focusedName)
      ?.focus();
  }

  /** Send `request`, update the plot's markers and return the result elements, unless a later request exists. */
  async function fetchResults(request) {
    const [response, { xAxis, yAxis }] = await Promise.all([
      collection.postRequest("search", request),
      axesPromise,
    ]);
    if (request !== latestRequest) return;
    const createMarker = (coordinates, label) => ({
      x: xAxis.project(coordinates),
      y: yAxis.project(coordinates),
      label,
      size: 12,
    });
    if (!closerNames.size) initialMarker = createMarker(response.query.coordinates, "Your image");
    plot.setMarkers(
      [initialMarker, closerNames.size && createMarker(response.query.coordinates, "Refined")].filter(
        Boolean,
      ),
    );
    if (!closerNames.size) plot.fitToPoints();
    const nearestTiles = response.neighbours.map(({ image, distance }) =>
      createResultTile(image, formatNumber(distance)),
    );
    const otherSelectedNames = [...closerNames].filter(
      (name) => !response.neighbours.some(({ image }) => image === name),
    );
    return [
      response.warning && createNotice("warning", response.warning),
      createNote("Click those that are closer to what you meant, and the search moves towards them."),
      createElement("div.tiles.results", { role: "group", ariaLabel: "Nearest images" }, nearestTiles),
      otherSelectedNames.length > 0 && [
        createElement("h3", {}, "Also chosen"),
        createElement(
          "div.tiles.results",
          {},
          otherSelectedNames.map((name) => createResultTile(name)),
        ),
      ],
      closerNames.size > 0 &&
        createElement("div", {}, createElement("button", { onclick: restartSearch }, "Start again")),
    ];
  }

  function createResultTile(name, distance) {
    const onclick = () => {
      if (!closerNames.delete(name)) closerNames.add(name);
      runSearch(name);
    };
    return createTile(collection, name, { onclick, ariaPressed: String(closerNames.has(name)) }, distance);
  }

  function setQueryFile(files) {
    file = files[0];
    const image = createElement("img.image-preview", { src: URL.createObjectURL(file), alt: file.name });
    image.onload = image.onerror = () => URL.revokeObjectURL(image.src);
    setChildren(preview, image);
    restartSearch();
  }

  setChildren(results, createNote("The five nearest images will appear here."));
  const zone = createDropZone("Drop an image here, or choose one", {}, setQueryFile);
  const queryPanel = createPanel(
    "Search by an image",
    createElement("div.query", {}, preview, zone),
    createField("Model", modelSelect),
  );
  const leftColumn = createElement("div.stack", {}, queryPanel, createPanel("Nearest", results));
  setChildren(
    root,
    createElement("div.columns", {}, leftColumn, createElement("div.stack", {}, plot.element, caption)),
  );
}
