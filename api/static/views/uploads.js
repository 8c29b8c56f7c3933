// The panels that upload images and import a table of judgments.

import { buildFormData } from "../lib/api.js";
import { createElement, setChildren } from "../lib/dom.js";
import { createDropZone } from "../lib/drop-zone.js";
import { formatCount, formatInteger } from "../lib/formatters.js";
import { ActionStatus, createNotice } from "../lib/notices.js";
import { createCheckbox, createField, createPanel, createSelect, createTable } from "../lib/widgets.js";

/** @import { CollectionClient } from "../lib/api.js" */

const BATCH_LIMITS = { fileCount: 50, byteCount: 64 * 2 ** 20 };
const TABLE_KIND_OPTIONS = [
  ["coords", "Coordinates"],
  ["answers", "Answers"],
  ["similarities", "Similarities"],
  ["distances", "Distances"],
];
const IMPORT_MODE_OPTIONS = [
  ["", "Ask me"],
  ["append", "Append: both count"],
  ["supersede", "Supersede: it corrects that import"],
];

/** Yield batches within BATCH_LIMITS. A file above the byte limit forms its own batch. */
function* iterateBatches(files) {
  let [batch, byteCount] = [[], 0];
  for (const file of files) {
    if (
      batch.length === BATCH_LIMITS.fileCount ||
      (batch.length && byteCount + file.size > BATCH_LIMITS.byteCount)
    ) {
      yield batch;
      [batch, byteCount] = [[], 0];
    }
    batch.push(file);
    byteCount += file.size;
  }
  yield batch;
}

/**
 * Create the panel that uploads images in batches and lists the rejected files.
 * @param {CollectionClient} collection
 */
export function createUploadPanel(collection) {
  const [actionStatus, rejectedFiles] = [new ActionStatus(), createElement("div")];
  async function uploadImages(allFiles) {
    const receipts = [];
    setChildren(rejectedFiles);
    for (const files of iterateBatches(allFiles)) {
      actionStatus.showNotice(
        "busy",
        `Sending: ${formatInteger(receipts.length)} of ${formatInteger(allFiles.length)}`,
      );
      // Names are sent in a separate field, because browsers escape quotes in multipart file names.
      const names = files.map((file) => file.path ?? file.name);
      const response = await collection
        .postRequest("images", buildFormData({ files, names }))
        .catch((error) => {
          // A file above the request size limit is alone in its batch, and must not abort the remaining batches.
          if (error.status !== 413) throw error;
          return { files: names.map((image) => ({ image, status: "refused", cause: error.message })) };
        });
      receipts.push(...response.files);
    }
    const filterReceipts = (status) => receipts.filter((receipt) => receipt.status === status);
    const rejectedRows = filterReceipts("refused").map(({ image, cause }) => [image, cause]);
    setChildren(
      rejectedFiles,
      rejectedRows.length > 0 && createTable("Refused files", ["Refused", "Cause"], rejectedRows),
    );
    const otherSummaries = [
      ["Already here", "unchanged"],
      ["Skipped, as not images", "skipped"],
    ]
      .filter(([, status]) => filterReceipts(status).length)
      .map(([label, status]) => ` ${label}: ${formatInteger(filterReceipts(status).length)}.`);
    return `Added ${formatCount(filterReceipts("added").length, "image")}.${otherSummaries.join("")}`;
  }
  const zone = createDropZone("Drop images here, or choose them", { multiple: true }, (files) =>
    actionStatus.runAction("Sending…", () => uploadImages(files)),
  );
  return createPanel("Add images", zone, actionStatus.element, rejectedFiles);
}

/**
 * Create the panel that imports tables of judgments.
 * @param {CollectionClient} collection
 */
export function createImportPanel(collection) {
  const [actionStatus, warnings, kindSelect, replaceCheckbox] = [
    new ActionStatus(),
    createElement("div"),
    createSelect(TABLE_KIND_OPTIONS),
    createElement("input"),
  ];
  const modeSelect = createSelect(IMPORT_MODE_OPTIONS);
  async function importTables(files) {
    setChildren(warnings);
    const option = replaceCheckbox.checked ? "replace" : modeSelect.value;
    const result = await collection.postRequest(
      `imports/${kindSelect.value}`,
      buildFormData({ files, ...(option && { [option]: true }) }),
    );
    const excluded = result.excluded.length
      ? [`${formatCount(result.excluded.length, "respondent")} will be left out.`]
      : [];
    setChildren(
      warnings,
      [...result.warnings, ...excluded].map((text) => createNotice("warning", text)),
    );
    [replaceCheckbox.checked, modeSelect.value] = [false, ""];
    return `Imported ${formatCount(result.rows, "row")}. The collection has ${formatCount(result.anchors, "anchor")}.`;
  }
  const zone = createDropZone("Drop a table here, or choose one", { multiple: true }, (files) =>
    actionStatus.runAction("Importing…", () => importTables(files)),
  );
  const modeField = createField("If it changes an earlier import", modeSelect);
  const controls = createElement(
    "div.row",
    {},
    createField("It holds", kindSelect),
    modeField,
    createCheckbox("Discard all earlier judgments", replaceCheckbox),
  );
  return createPanel("Import a table", controls, zone, actionStatus.element, warnings);
}
