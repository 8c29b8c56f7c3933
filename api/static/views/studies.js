// The Ask view, where the owner creates, monitors and revokes studies. ask.js is the respondent's page.

import { requestJson } from "../lib/api.js";
import { createElement, renderIfChanged, setChildren } from "../lib/dom.js";
import { formatInteger, formatPercent } from "../lib/formatters.js";
import { ActionStatus, createNotice } from "../lib/notices.js";
import {
  createDescriptionList,
  createEmptyState,
  createField,
  createForm,
  createNoImagesState,
  createPanel,
  createSelect,
} from "../lib/widgets.js";

/** @import { Status } from "../lib/api-types.js" */
/** @import { CollectionClient } from "../lib/api.js" */

const LAYOUT_LABELS = { "2-of-3": "2 of 3", "1-of-12": "1 of 12", "4-of-12": "4 of 12" };

/**
 * Render the Ask view into `root`. Return the poll callback, which refreshes the list of studies.
 * @param {HTMLElement} root
 * @param {CollectionClient} collection
 * @param {Status} status
 */
export function mountStudiesView(root, collection, status) {
  if (!status.images.total) return setChildren(root, createNoImagesState(collection));
  const [studyList, actionStatus] = [createElement("div.stack"), new ActionStatus()];

  async function refreshStudies() {
    const studies = (await collection.getJson("studies")).sort((a, b) => b.id - a.id);
    const createNoStudiesState = () =>
      createEmptyState(
        "No studies yet",
        "A study gives you a link to send to respondents. Their answers become judgments.",
      );
    renderIfChanged(studyList, studies, () =>
      studies.length ? studies.map(createStudyPanel) : createNoStudiesState(),
    );
  }

  function revokeStudy(id) {
    if (!confirm("Revoke this link? It will stop working for everyone. The answers stay.")) return;
    actionStatus.runAction("Revoking…", () =>
      requestJson("DELETE", collection.getUrl(`studies/${id}`)).then(refreshStudies),
    );
  }

  function createStudyPanel({ id, link, revoked, settings, respondents, answers, accuracy, warning }) {
    const linkInput = createElement("input", {
      readOnly: true,
      value: new URL(link, location.href),
      onfocus: () => linkInput.select(),
    });
    return createPanel(
      settings.question,
      createDescriptionList([
        ["State", revoked ? "Revoked" : "Open"],
        ["Screen", LAYOUT_LABELS[settings.layout]],
        ["Respondents", formatInteger(respondents)],
        ["Answers", formatInteger(answers)],
        ["Held-out accuracy", formatPercent(accuracy)],
      ]),
      warning && createNotice("warning", warning),
      !revoked && createField("Link for respondents", linkInput),
      createElement(
        "div.row",
        {},
        createElement(
          "a.button",
          { href: collection.getUrl(`studies/${id}/answers.csv`), download: "" },
          "Download answers",
        ),
        !revoked && createElement("button.danger", { onclick: () => revokeStudy(id) }, "Revoke"),
      ),
    );
  }

  const createStudy = (request) => collection.postRequest("studies", request).then(refreshStudies);
  setChildren(
    root,
    createElement(
      "div.columns",
      {},
      createPanel("New study", createStudyForm(createStudy)),
      createElement("div.stack", {}, actionStatus.element, studyList),
    ),
  );
  return refreshStudies;
}

/** Create the form for a new study. Empty fields are omitted, so that the server's defaults apply. */
function createStudyForm(onSubmit) {
  const createNumberInput = (name, placeholder, step = "1") =>
    createElement("input", { name, type: "number", min: 0, step, placeholder });
  const actionStatus = new ActionStatus();
  const buildRequest = () => {
    const filledInputs = /** @type {HTMLInputElement[]} */ ([...element.elements]).filter(
      ({ name, value }) => name && value,
    );
    return Object.fromEntries(
      filledInputs.map(({ name, type, value }) => [name, type === "number" ? Number(value) : value]),
    );
  };
  const advancedFields = [
    createField("Most images to ask about", createNumberInput("images", "300")),
    createField("Share of catch trials", createNumberInput("catch_share", "0.1", "any")),
    createField(
      "Share of screens that may be skipped (2 of 3)",
      createNumberInput("skip_share", "0.2", "any"),
    ),
    createField("Share drawn at random, for the accuracy", createNumberInput("random_share", "0.15", "any")),
    createField("Completion code", createElement("input", { name: "code", placeholder: "Random" })),
    createField(
      "Redirect at the end, with {respondent} and {code} filled in",
      createElement("input", { name: "redirect", type: "url" }),
    ),
  ];
  const element = createForm(
    () => actionStatus.runAction("Starting…", () => onSubmit(buildRequest()).then(() => element.reset())),
    createField(
      "Question",
      createElement("input", { name: "question", required: true, placeholder: "Which two look most alike?" }),
    ),
    createElement(
      "div.row",
      {},
      createField("Screen", createSelect(Object.entries(LAYOUT_LABELS), { name: "layout" })),
      createField("Screens for each person", createNumberInput("screens", "40")),
    ),
    createField("Consent text", createElement("textarea", { name: "consent", rows: 4 })),
    createElement(
      "details",
      {},
      createElement("summary", {}, "More settings"),
      createElement("div.stack", {}, advancedFields),
    ),
    createElement("div", {}, createElement("button.primary", {}, "Start the study")),
    actionStatus.element,
  );
  return element;
}
