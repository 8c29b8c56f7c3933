// The Overview view: totals, uploads, training, queues, failures and models.

import { requestJson } from "../lib/api.js";
import { createElement, renderIfChanged, setChildren } from "../lib/dom.js";
import { formatInteger, formatScore } from "../lib/formatters.js";
import { ActionStatus, createNotice } from "../lib/notices.js";
import { createDescriptionList, createNote, createPanel, createTable } from "../lib/widgets.js";
import { createTrainingPanel } from "./training.js";
import { createImportPanel, createUploadPanel } from "./uploads.js";

/** @import { Status } from "../lib/api-types.js" */
/** @import { CollectionClient } from "../lib/api.js" */

const MAX_FAILURE_ROWS = 100;
const MODEL_STATE_LABELS = { active: "Active", placing: "Placing…", previous: "Previous", kept: "Kept" };

/**
 * Render the Overview view into `root`. Return the poll callback, which refreshes every panel.
 * @param {HTMLElement} root
 * @param {CollectionClient} collection
 * @returns {Promise<(status: Status) => Promise<void>>}
 */
export async function mountOverview(root, collection) {
  const [totals, queues, failures, models] = [
    createElement("section.panel.totals.wide"),
    createElement("div.stack"),
    createElement("div.stack"),
    createElement("div"),
  ];
  const [retryStatus, activationStatus] = [new ActionStatus(), new ActionStatus()];
  const trainingPanel = await createTrainingPanel(collection);
  const modelsPanel = createPanel("Models", models, activationStatus.element);
  modelsPanel.classList.add("wide");
  const leftColumn = createElement(
    "div.stack",
    {},
    createUploadPanel(collection),
    createImportPanel(collection),
  );
  const rightColumn = createElement("div.stack", {}, trainingPanel.element, createPanel("Queues", queues));
  leftColumn.append(createPanel("Failures", failures, retryStatus.element));
  setChildren(root, createElement("div.columns", {}, totals, leftColumn, rightColumn, modelsPanel));

  return async (status) => {
    const { images, anchors, blocked, warnings, sources } = status;
    trainingPanel.updateProgress(status);
    const problems = [blocked, ...warnings, ...sources.map(({ cause }) => cause)].filter(Boolean);
    renderIfChanged(totals, { images, anchors, problems }, renderTotals);
    const [queueInfo, failed, modelInfos] = await Promise.all([
      requestJson("GET", "/v1/queues"),
      images.failed
        ? collection.getJson("images", { state: "failed", limit: MAX_FAILURE_ROWS })
        : { images: [] },
      status.model ? collection.listModels() : [],
    ]);
    const failureRows = [...failed.images, ...sources.flatMap(({ refused }) => refused)].map(
      ({ image, cause }) => [image, cause],
    );
    renderIfChanged(queues, queueInfo, renderQueues);
    renderIfChanged(failures, failureRows, () =>
      renderFailures(collection, failureRows, failed.next, retryStatus),
    );
    renderIfChanged(models, modelInfos, () => renderModels(collection, modelInfos, activationStatus));
  };
}

function renderTotals({ images: { total, placed, waiting, failed }, anchors, problems }) {
  const counts = Object.entries({
    Images: total,
    Anchors: anchors,
    Placed: placed,
    Waiting: waiting,
    Failed: failed,
  });
  return [
    createDescriptionList(counts.map(([name, value]) => [name, formatInteger(value)])),
    problems.map((text) => createNotice("warning", text)),
  ];
}

function renderQueues({ queues, flower }) {
  const rows = queues.map(({ lane, waiting, running }) => [
    lane,
    formatInteger(waiting),
    formatInteger(running),
  ]);
  return [
    createTable("Queues", ["Queue", "Waiting", "Running"], rows),
    createNote(
      "Jobs of all collections. ",
      flower && createElement("a", { href: flower, target: "_blank" }, "Open Flower"),
    ),
  ];
}

function renderFailures(collection, failureRows, hasMoreFailures, actionStatus) {
  if (!failureRows.length) return createNote("No image has failed.");
  const retryFailedImages = async () =>
    `Tried again: ${formatInteger((await collection.postRequest("retry")).images)}.`;
  return [
    createTable("Failures", ["Image", "Cause"], failureRows),
    hasMoreFailures && createNote(`These are the first ${MAX_FAILURE_ROWS}.`),
    createElement(
      "div",
      {},
      createElement(
        "button",
        { onclick: () => actionStatus.runAction("Retrying…", retryFailedImages) },
        "Retry all",
      ),
    ),
  ];
}

function renderModels(collection, models, actionStatus) {
  if (!models.length)
    return createNote("No model yet. Import a table, pin images or ask people, then train.");
  const createRow = ({ number, state, recipe, dimensions, anchors, held_out: heldOut, verdict }) => {
    const onclick = () =>
      actionStatus.runAction(
        "Activating…",
        async () => void (await collection.postRequest(`models/${number}/activate`)),
      );
    const verb = state === "previous" ? "Roll back to" : "Activate";
    const action =
      state === "active"
        ? createElement("a", { href: collection.getUrl("report.html"), download: "report.html" }, "Report")
        : state !== "placing" && createElement("button", { onclick }, `${verb} ${number}`);
    const scoreElement = createElement("span", { title: verdict }, formatScore(heldOut));
    return [
      number,
      MODEL_STATE_LABELS[state],
      recipe,
      dimensions.length,
      formatInteger(anchors),
      scoreElement,
      action,
    ];
  };
  return createTable(
    "Models",
    ["Model", "State", "Recipe", "Dimensions", "Anchors", "Held out", "Action"],
    models.map(createRow),
  );
}
