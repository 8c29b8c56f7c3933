// The board on which images are pinned. A position is [x, y], from 0 to 100 rightwards and upwards.

import { createElement } from "../lib/dom.js";
import { ARROW_DIRECTIONS, createEmptyState, createTile } from "../lib/widgets.js";

/** @import { Position } from "../lib/api-types.js" */
/** @import { CollectionClient } from "../lib/api.js" */

/** Clamp `value` to the range 0 to 100, and round it to one decimal. */
const clampCoordinate = (value) => Math.round(10 * Math.min(100, Math.max(0, value))) / 10;

export class PinBoard {
  pins = new Map();
  #tiles = new Map();
  #pinArea = createElement("div.pin-area");
  #emptyState = createEmptyState("Drag images here", "Put those that are alike close together.");

  /**
   * @param {CollectionClient} collection
   * @param {() => void} onChange Called after the user moves a pin.
   * @param {(name: string) => void} onUnpin Called when the user requests a pin's removal.
   */
  constructor(collection, onChange, onUnpin) {
    this.collection = collection;
    this.onChange = onChange;
    this.onUnpin = onUnpin;
    this.element = createElement(
      "div.board",
      { role: "group", ariaLabel: "Board" },
      this.#emptyState,
      this.#pinArea,
    );
  }

  /**
   * Convert a pointer event's location to a position on the board.
   * @param {MouseEvent} event
   */
  getPointerPosition({ clientX, clientY }) {
    const { left, bottom, width, height } = this.#pinArea.getBoundingClientRect();
    return [(100 * (clientX - left)) / width, (100 * (bottom - clientY)) / height];
  }

  /**
   * Add or move the pin of image `name`, and return its element.
   * @param {string} name
   * @param {Position} position
   * @returns {HTMLElement}
   */
  setPin(name, position) {
    const [x, y] = position.map(clampCoordinate);
    if (!this.#tiles.has(name)) this.#tiles.set(name, this.#pinArea.appendChild(this.#createPinTile(name)));
    const element = this.#tiles.get(name);
    this.pins.set(name, [x, y]);
    Object.assign(element.style, { left: `${x}%`, top: `${100 - y}%` });
    element.ariaLabel = `${name}, ${Math.round(x)} across, ${Math.round(y)} up`;
    this.#emptyState.hidden = true;
    return element;
  }

  /** @param {string} name */
  removePin(name) {
    this.#tiles.get(name).remove();
    this.#tiles.delete(name);
    this.pins.delete(name);
    this.#emptyState.hidden = this.pins.size > 0;
  }

  #createPinTile(name) {
    const element = createTile(this.collection, name, { ondblclick: () => this.onUnpin(name) });
    const movePin = (deltaX, deltaY) =>
      this.setPin(name, [this.pins.get(name)[0] + deltaX, this.pins.get(name)[1] + deltaY]);
    let dragOffset;
    element.onpointerdown = (event) => {
      element.setPointerCapture(event.pointerId);
      dragOffset = this.getPointerPosition(event).map((value, axis) => value - this.pins.get(name)[axis]);
    };
    element.onpointermove = (event) => {
      if (dragOffset)
        this.setPin(
          name,
          this.getPointerPosition(event).map((value, axis) => value - dragOffset[axis]),
        );
    };
    element.onlostpointercapture = () => {
      dragOffset = null;
      this.onChange();
    };
    element.onkeydown = (event) => {
      const step = event.shiftKey ? 10 : 2;
      if (event.key in ARROW_DIRECTIONS)
        movePin(step * ARROW_DIRECTIONS[event.key][0], -step * ARROW_DIRECTIONS[event.key][1]);
      else if (event.key === "Delete" || event.key === "Backspace") this.onUnpin(name);
      else return;
      event.preventDefault();
      this.onChange();
    };
    return element;
  }
}
