// The transform from map coordinates to screen pixels. Each axis has its own scale, because dimensions have different units.

/** @import { Marker } from "./layers.js" */
/** @import { Points } from "./points.js" */

const MARGIN_PIXELS = 56;

/** Return the centre and the non-zero length of the interval that contains both sets of values. */
function computeExtent(values, extraValues) {
  let [min, max] = [Math.min(...extraValues), Math.max(...extraValues)];
  for (const value of values) {
    if (value < min) min = value;
    if (value > max) max = value;
  }
  return min > max ? [0, 1] : [(min + max) / 2, max - min || 1];
}

/** A viewport of `width` by `height` pixels, centred on the map coordinates `x` and `y`. */
export class Camera {
  x = 0;
  y = 0;
  spanX = 1;
  spanY = 1;
  width = 1;
  height = 1;
  zoom = 1;

  /**
   * Centre and scale the viewport so that it contains all points and markers.
   * @param {Points} points
   * @param {Marker[]} markers
   */
  fitToPoints(points, markers) {
    [this.x, this.spanX] = computeExtent(
      points.x,
      markers.map((marker) => marker.x),
    );
    [this.y, this.spanY] = computeExtent(
      points.y,
      markers.map((marker) => marker.y),
    );
    this.zoom = 1;
  }

  get scaleX() {
    return (this.zoom * Math.max(1, this.width - 2 * MARGIN_PIXELS)) / this.spanX;
  }

  get scaleY() {
    return (this.zoom * Math.max(1, this.height - 2 * MARGIN_PIXELS)) / this.spanY;
  }

  /** @param {number} x */
  toScreenX(x) {
    return this.width / 2 + (x - this.x) * this.scaleX;
  }

  /** @param {number} y */
  toScreenY(y) {
    return this.height / 2 - (y - this.y) * this.scaleY;
  }

  /**
   * Move the content by an offset in pixels.
   * @param {number} deltaX
   * @param {number} deltaY
   */
  panBy(deltaX, deltaY) {
    this.x -= deltaX / this.scaleX;
    this.y += deltaY / this.scaleY;
  }

  /**
   * Multiply the zoom by `factor`, keeping the content at the given pixel fixed.
   * @param {number} factor
   * @param {number} [screenX]
   * @param {number} [screenY]
   */
  zoomBy(factor, screenX = this.width / 2, screenY = this.height / 2) {
    const [deltaX, deltaY] = [screenX - this.width / 2, screenY - this.height / 2];
    this.panBy(-deltaX, -deltaY);
    this.zoom = Math.min(1e5, Math.max(0.25, this.zoom * factor));
    this.panBy(deltaX, deltaY);
  }
}
