// Progress, success and error messages for asynchronous actions.

import { createElement, setChildren } from "./dom.js";

/** @typedef {"busy" | "done" | "warning" | "error"} NoticeKind */

/**
 * Create a message that screen readers announce.
 * @param {NoticeKind} kind
 * @param {string} text
 */
export const createNotice = (kind, text) =>
  createElement(
    `p.notice.${kind}`,
    { role: kind === "error" ? "alert" : "status" },
    text.replace(/^the /, "The "),
  );

/** Runs one action at a time, and displays its progress and result in `element`. */
export class ActionStatus {
  element = createElement("div");
  #isRunning = false;

  /**
   * Replace the current notice, or remove it if `text` is empty.
   * @param {NoticeKind} kind
   * @param {string | void} text
   */
  showNotice(kind, text) {
    setChildren(this.element, text && createNotice(kind, text));
  }

  /**
   * Run `action` and display the text that it returns, or its error. Do nothing if an action is running.
   * @param {string} busyMessage
   * @param {() => Promise<string | void>} action
   */
  async runAction(busyMessage, action) {
    if (this.#isRunning) return;
    this.#isRunning = true;
    this.showNotice("busy", busyMessage);
    try {
      this.showNotice("done", await action());
    } catch (error) {
      this.showNotice("error", error.message);
    }
    this.#isRunning = false;
  }
}

/**
 * Return a function that renders a promise's result in `element`, unless a later call has superseded it.
 * @param {Element} element
 * @returns {(busyMessage: string, contentPromise: Promise<unknown>) => Promise<void>}
 */
export function createLoader(element) {
  let latestPromise;
  return async (busyMessage, contentPromise) => {
    latestPromise = contentPromise;
    setChildren(element, createNotice("busy", busyMessage));
    const result = await contentPromise.catch((error) => createNotice("error", error.message));
    if (latestPromise === contentPromise) setChildren(element, result);
  };
}
