// The controls that start and cancel a training, and its progress display.

import { requestJson } from "../lib/api.js";
import { createElement, renderIfChanged } from "../lib/dom.js";
import { formatInteger } from "../lib/formatters.js";
import { ActionStatus, createNotice } from "../lib/notices.js";
import { createField, createNote, createPanel, createSelect } from "../lib/widgets.js";

/** @import { Status, TrainingInfo } from "../lib/api-types.js" */
/** @import { CollectionClient } from "../lib/api.js" */

const STAGE_LABELS = { extracting: "Extracting features", fitting: "Fitting", placing: "Placing the images" };

/**
 * Return a notice with the progress or result of `training`, or null if there is no training.
 * @param {CollectionClient} collection
 * @param {TrainingInfo | null} training
 */
export function createTrainingProgress(collection, training) {
  if (!training) return null;
  const { state, done, total, cause, model } = training;
  if (state in STAGE_LABELS) {
    return cause
      ? createNotice("warning", cause)
      : createNotice("busy", `${STAGE_LABELS[state]}: ${formatInteger(done)} of ${formatInteger(total)}`);
  }
  if (state === "failed") return createNotice("error", `The training failed: ${cause}`);
  if (state === "cancelled") return createNotice("warning", "The training was cancelled.");
  if (!model) return createNotice("done", cause ?? "The training is done.");
  const result = createNotice(
    model.learned ? "done" : "warning",
    `Model ${model.number} is trained. ${model.verdict} `,
  );
  if (cause) result.append(`Note: ${cause}`);
  if (model.state === "active")
    result.append(createElement("a", { href: collection.getViewLink("map") }, "See the map"));
  return result;
}

/**
 * Create the panel with the recipe selector and the Train and Cancel buttons.
 * @param {CollectionClient} collection
 * @returns {Promise<{element: HTMLElement, updateProgress: (status: Status) => void}>}
 */
export async function createTrainingPanel(collection) {
  const recipes = await requestJson("GET", "/v1/recipes");
  const [actionStatus, recipeDescription, progress] = [
    new ActionStatus(),
    createNote(),
    createElement("div"),
  ];
  const updateDescription = () =>
    (recipeDescription.textContent = recipes[recipeSelect.selectedIndex].description);
  const recipeSelect = createSelect(
    recipes.map(({ name }) => [name, name]),
    { value: "default", onchange: updateDescription },
  );
  const createPostHandler = (busyMessage, path, buildBody) => () =>
    actionStatus.runAction(busyMessage, async () => void (await collection.postRequest(path, buildBody?.())));
  const trainButton = createElement(
    "button.primary",
    { onclick: createPostHandler("Starting…", "trainings", () => ({ recipe: recipeSelect.value })) },
    "Train",
  );
  const cancelButton = createElement(
    "button",
    { onclick: createPostHandler("Cancelling…", "cancel"), hidden: true },
    "Cancel",
  );
  updateDescription();
  return {
    element: createPanel(
      "Train",
      createElement("div.row", {}, createField("Recipe", recipeSelect), trainButton, cancelButton),
      recipeDescription,
      actionStatus.element,
      progress,
    ),
    updateProgress({ training }) {
      cancelButton.hidden = !(training?.state in STAGE_LABELS);
      renderIfChanged(progress, training ?? null, (trainingInfo) =>
        createTrainingProgress(collection, trainingInfo),
      );
    },
  };
}
