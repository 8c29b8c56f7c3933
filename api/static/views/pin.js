// The Pin view: the user arranges images on a board, and their positions are imported as coordinates.
// Until the import, localStorage holds the pins as a draft.

import { buildFormData } from "../lib/api.js";
import { createElement, renderIfChanged, setChildren } from "../lib/dom.js";
import { formatCount, formatInteger } from "../lib/formatters.js";
import { ActionStatus } from "../lib/notices.js";
import { createNoImagesState, createNote, createTile } from "../lib/widgets.js";
import { PinBoard } from "./pin-board.js";
import { createTrainingProgress } from "./training.js";

/** @import { Status, ImageInfo } from "../lib/api-types.js" */
/** @import { CollectionClient } from "../lib/api.js" */

// No other table is likely to have these dimension names, so the server rejects appending pins to another space.
const PIN_DIMENSIONS = ["pin_x", "pin_y"];
const MIN_PIN_COUNT = 10;
const PAGE_SIZE = 300;
const HELP_TEXT =
  "Drag an image to the board, or press Enter on it and move it with the arrows (faster with Shift). " +
  "Delete or a double click takes it off.";

/**
 * Render the Pin view into `root`. Return the poll callback, which displays the training's progress.
 * @param {HTMLElement} root
 * @param {CollectionClient} collection
 * @param {Status} status
 */
export async function mountPinView(root, collection, status) {
  if (!status.images.total) return setChildren(root, createNoImagesState(collection));
  const board = new PinBoard(collection, handlePinsChange, unpinImage);
  const [actionStatus, loadStatus] = [new ActionStatus(), new ActionStatus()];
  const [unpinnedImages, pinCountLabel, progress] = [
    createElement("div.tiles.unpinned-images"),
    createElement("span.checkbox.note"),
    createElement("div"),
  ];
  const moreButton = createElement("button", { hidden: true, onclick: loadImages }, "More images");
  const trainButton = createElement(
    "button.primary",
    { onclick: () => actionStatus.runAction("Sending the pins…", trainFromPins) },
    "Train from pins",
  );
  const [tiles, importedNames] = [new Map(), new Set()];
  let pageCursor, draggedName, trainingId;

  function handlePinsChange() {
    writeDraft(collection, board.pins);
    for (const [name, element] of tiles) element.hidden = board.pins.has(name);
    const missingCount = MIN_PIN_COUNT - board.pins.size;
    pinCountLabel.textContent =
      `${formatInteger(board.pins.size)} pinned` +
      (missingCount > 0 ? `. Training needs ${missingCount} more.` : "");
    trainButton.disabled = missingCount > 0;
  }

  function pinImage(name, position) {
    board.setPin(name, position).focus();
    handlePinsChange();
  }

  function unpinImage(name) {
    if (importedNames.has(name))
      return actionStatus.showNotice(
        "warning",
        `${name} is an anchor now. It can be moved, but not taken off.`,
      );
    board.removePin(name);
    handlePinsChange();
    tiles.get(name)?.focus();
  }

  function loadImages() {
    return loadStatus.runAction("Loading the images…", async () => {
      const page = await collection.getJson("images", { after: pageCursor, limit: PAGE_SIZE });
      for (const image of page.images.filter(({ state }) => state !== "failed")) {
        const [name, position] = [image.image, getTrainedPosition(image)];
        if (position) importedNames.add(name);
        if (position && !board.pins.has(name)) board.setPin(name, position);
        const ondragstart = (event) => event.dataTransfer.setData("text/plain", (draggedName = name));
        const handlers = {
          ondragstart,
          ondragend: () => (draggedName = null),
          onclick: () => pinImage(name, [50, 50]),
        };
        tiles.set(
          name,
          unpinnedImages.appendChild(createTile(collection, name, { draggable: true, ...handlers })),
        );
      }
      pageCursor = page.next;
      moreButton.hidden = !pageCursor;
      handlePinsChange();
    });
  }

  async function trainFromPins() {
    try {
      await importPins(collection, board.pins, false);
    } catch (error) {
      if (!isSpaceConflict(error)) throw error;
      const anchorCountText = formatCount((await collection.fetchStatus()).anchors, "image");
      if (
        !confirm(
          `This collection has other judgments, of ${anchorCountText}. Discard them and use the pins instead?`,
        )
      ) {
        return "Nothing was changed. To keep both, pin in another collection.";
      }
      await importPins(collection, board.pins, true);
    }
    for (const name of board.pins.keys()) importedNames.add(name);
    trainingId = (await collection.postRequest("trainings", {})).id;
  }

  board.element.ondragover = (event) => event.preventDefault();
  board.element.ondrop = (event) => {
    event.preventDefault();
    if (draggedName) pinImage(draggedName, board.getPointerPosition(event));
  };
  for (const [name, position] of readDraft(collection)) board.setPin(name, position);
  const sidebar = createElement(
    "aside.panel",
    { ariaLabel: "Images to pin" },
    createElement("h2", {}, "Images"),
    createNote(HELP_TEXT),
    unpinnedImages,
    loadStatus.element,
    moreButton,
  );
  setChildren(
    root,
    createElement("div.row", {}, trainButton, pinCountLabel, actionStatus.element, progress),
    createElement("div.with-sidebar", {}, board.element, sidebar),
  );
  handlePinsChange();
  await loadImages();

  return ({ training: latestTraining }) =>
    renderIfChanged(
      progress,
      trainingId && latestTraining?.id === trainingId && latestTraining,
      (trainingInfo) => createTrainingProgress(collection, trainingInfo),
    );
}

const getDraftKey = (collection) => `pins/${collection.name}`;

const readDraft = (collection) => JSON.parse(localStorage.getItem(getDraftKey(collection)) ?? "[]");
const writeDraft = (collection, pins) =>
  localStorage.setItem(getDraftKey(collection), JSON.stringify([...pins]));

/**
 * Return the position at which an image was pinned for the active model, or null.
 * @param {ImageInfo} imageInfo
 */
function getTrainedPosition({ placement }) {
  const isPinned =
    placement?.origin === "anchor" && Object.keys(placement.coordinates).join() === PIN_DIMENSIONS.join();
  return isPinned ? Object.values(placement.coordinates) : null;
}

/** Return true if an import failed only because the existing judgments describe another space. */
const isSpaceConflict = (error) => error.status === 422 && error.message.includes("--replace");

/** Import `pins` as coordinates. Validate them first, so that unusable pins never replace existing judgments. */
async function importPins(collection, pins, replace) {
  const rows = [...pins].map(([name, position]) => `"${name.replaceAll('"', '""')}",${position}`);
  const files = new File([[`image,${PIN_DIMENSIONS}`, ...rows].join("\n")], "pins.csv");
  await collection.validateTable(
    "coords",
    buildFormData({ files, among: new Blob([[...pins.keys()].join("\n")]) }),
  );
  await collection.postRequest("imports/coords", buildFormData({ files, replace, append: !replace }));
}
