// The interactive scatter plot, with its pointer and keyboard controls.

import { createElement } from "../lib/dom.js";
import { formatCount } from "../lib/formatters.js";
import { ARROW_DIRECTIONS } from "../lib/widgets.js";
import { Camera } from "./camera.js";
import { drawGrid, drawMarkers, drawPoints, drawThumbnails } from "./layers.js";
import { computeLayout, findPointAt } from "./layout.js";
import { ThumbnailCache } from "./thumbnail-cache.js";

/** @import { CollectionClient } from "../lib/api.js" */
/** @import { ColourScheme } from "./colour-schemes.js" */
/** @import { Marker } from "./layers.js" */
/** @import { Points } from "./points.js" */

/** @typedef {{points?: Points, colourScheme?: ColourScheme, markers?: Marker[], showThumbnails?: boolean}} Scene */

const THUMBNAIL_DEBOUNCE_MILLISECONDS = 120;
const ZOOM_STEP = 1.6;
const MAX_CLICK_DISTANCE_PIXELS = 5;
const KEYBOARD_HELP = "Arrows pan, plus and minus zoom, and Enter picks the image in the middle.";

export class Plot {
  #camera = new Camera();
  #canvas = createElement("canvas", { tabIndex: 0, role: "application" });
  // The grid and points are cached in this layer, so that a loaded thumbnail does not redraw every point.
  #pointLayer = createElement("canvas");
  /** @type {Scene} */
  #scene = { markers: [], showThumbnails: true };
  #layout;
  #animationFrameId;
  #debounceTimerId;

  /**
   * @param {CollectionClient} collection
   * @param {(pointIndex: number) => void} [onSelect]
   */
  constructor(collection, onSelect) {
    const createButton = (text, ariaLabel, onclick) => createElement("button", { ariaLabel, onclick }, text);
    const zoomButtons = [
      createButton("+", "Zoom in", () => this.zoomBy(ZOOM_STEP)),
      createButton("−", "Zoom out", () => this.zoomBy(1 / ZOOM_STEP)),
      createButton("Fit", "Fit all images", () => this.fitToPoints()),
    ];
    this.element = createElement(
      "div.plot",
      {},
      this.#canvas,
      createElement("div.row.zoom", {}, zoomButtons),
    );
    this.onSelect = onSelect;
    this.thumbnailCache = new ThumbnailCache(collection, () => this.#scheduleRender());
    addInputHandlers(this.#canvas, this);
    new ResizeObserver(() => this.updateScene()).observe(this.#canvas);
    matchMedia("(prefers-color-scheme: dark)").onchange = () => this.updateScene();
  }

  /**
   * Apply `changes`, invalidate the layout and schedule a render.
   * @param {Scene} [changes]
   */
  updateScene(changes = {}) {
    Object.assign(this.#scene, changes);
    this.#layout = null;
    this.#scheduleRender();
  }

  /**
   * Replace the markers without recomputing the layout.
   * @param {Marker[]} markers
   */
  setMarkers(markers) {
    this.#scene.markers = markers;
    this.#scheduleRender();
  }

  fitToPoints() {
    if (this.#scene.points) this.#camera.fitToPoints(this.#scene.points, this.#scene.markers);
    this.updateScene();
  }

  /**
   * Move the content by an offset in pixels.
   * @param {number} deltaX
   * @param {number} deltaY
   */
  panBy(deltaX, deltaY) {
    this.#camera.panBy(deltaX, deltaY);
    this.updateScene();
  }

  /**
   * Zoom around a pixel, by default the centre.
   * @param {number} factor
   * @param {number} [screenX]
   * @param {number} [screenY]
   */
  zoomBy(factor, screenX, screenY) {
    this.#camera.zoomBy(factor, screenX, screenY);
    this.updateScene();
  }

  /**
   * Call `onSelect` with the point at a pixel, if one is within `maxDistance` pixels.
   * @param {number} screenX
   * @param {number} screenY
   * @param {number} maxDistance
   */
  selectPointAt(screenX, screenY, maxDistance) {
    if (!this.#scene.points) return;
    const index = findPointAt(this.#layout ?? this.#updateLayout(), screenX, screenY, maxDistance);
    if (index !== undefined) this.onSelect?.(index);
  }

  #scheduleRender() {
    if (this.#animationFrameId) return;
    this.#animationFrameId = requestAnimationFrame(() => {
      this.#animationFrameId = null;
      if (this.#scene.points && this.#canvas.clientWidth) this.#renderFrame();
    });
  }

  /** Resize and clear `canvas`, and return a context that draws in CSS pixels. */
  #resetCanvas(canvas) {
    const [width, height] = [this.#camera.width, this.#camera.height].map((size) => size * devicePixelRatio);
    const context = Object.assign(canvas, { width, height }).getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    return context;
  }

  /** Compute and return the layout, redraw the point layer and schedule the thumbnail requests. */
  #updateLayout() {
    const { points, colourScheme, showThumbnails } = this.#scene;
    Object.assign(this.#camera, { width: this.#canvas.clientWidth, height: this.#canvas.clientHeight });
    const layout = (this.#layout = computeLayout(points, this.#camera, showThumbnails));
    const context = this.#resetCanvas(this.#pointLayer);
    drawGrid(context, this.#camera);
    drawPoints(context, layout, colourScheme);
    clearTimeout(this.#debounceTimerId);
    this.#debounceTimerId = setTimeout(
      () => this.thumbnailCache.requestImages(layout.thumbnailIndices.map((i) => points.ids[i])),
      THUMBNAIL_DEBOUNCE_MILLISECONDS,
    );
    this.#canvas.ariaLabel = `Map of ${formatCount(points.length, "image")}. ${KEYBOARD_HELP}`;
    return layout;
  }

  #renderFrame() {
    const { points, colourScheme, markers } = this.#scene;
    const layout = this.#layout ?? this.#updateLayout();
    const context = this.#resetCanvas(this.#canvas);
    context.drawImage(this.#pointLayer, 0, 0, this.#camera.width, this.#camera.height);
    drawThumbnails(context, points, layout, colourScheme, this.thumbnailCache);
    drawMarkers(context, this.#camera, markers);
  }
}

/**
 * Bind drag, pinch, wheel, click and key events on `canvas` to panning, zooming and selection.
 * @param {HTMLCanvasElement} canvas
 * @param {Plot} plot
 */
function addInputHandlers(canvas, plot) {
  const pointers = new Map();
  let dragDistance = 0;
  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, [event.offsetX, event.offsetY]);
    dragDistance = 0;
  };
  canvas.onpointermove = ({ pointerId, offsetX, offsetY }) => {
    if (!pointers.has(pointerId)) return;
    const [previousX, previousY] = pointers.get(pointerId);
    const otherPointer = [...pointers].find(([id]) => id !== pointerId)?.[1];
    const getPinchDistance = (x, y) => Math.hypot(x - otherPointer[0], y - otherPointer[1]) || 1;
    pointers.set(pointerId, [offsetX, offsetY]);
    dragDistance += Math.hypot(offsetX - previousX, offsetY - previousY);
    if (otherPointer)
      plot.zoomBy(
        getPinchDistance(offsetX, offsetY) / getPinchDistance(previousX, previousY),
        ...otherPointer,
      );
    else plot.panBy(offsetX - previousX, offsetY - previousY);
  };
  canvas.onlostpointercapture = (event) => pointers.delete(event.pointerId);
  canvas.onclick = (event) =>
    dragDistance < MAX_CLICK_DISTANCE_PIXELS && plot.selectPointAt(event.offsetX, event.offsetY, 12);
  canvas.onwheel = (event) => {
    event.preventDefault();
    plot.zoomBy(Math.exp(-event.deltaY * (event.deltaMode ? 0.05 : 0.002)), event.offsetX, event.offsetY);
  };
  canvas.onkeydown = (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const arrowDirection = ARROW_DIRECTIONS[event.key];
    if (arrowDirection) plot.panBy(-60 * arrowDirection[0], -60 * arrowDirection[1]);
    else if (event.key === "+" || event.key === "=") plot.zoomBy(ZOOM_STEP);
    else if (event.key === "-") plot.zoomBy(1 / ZOOM_STEP);
    else if (event.key === "0") plot.fitToPoints();
    else if (event.key === "Enter")
      plot.selectPointAt(canvas.clientWidth / 2, canvas.clientHeight / 2, Infinity);
    else return;
    event.preventDefault();
  };
}
