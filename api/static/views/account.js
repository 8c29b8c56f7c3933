// The sign-in form, and the header's collection selector and sign-out button.

import { CollectionClient, sendRequest } from "../lib/api.js";
import { createElement, setChildren } from "../lib/dom.js";
import { ActionStatus } from "../lib/notices.js";
import { createField, createForm, createNote, createPanel, createSelect } from "../lib/widgets.js";

/** @import { CollectionInfo } from "../lib/api-types.js" */

const accountElement = document.querySelector("#account");

/**
 * Clear the header's controls, and return a form that exchanges the token for a session cookie.
 * @param {() => unknown} onSignedIn
 */
export function createSignInForm(onSignedIn) {
  setChildren(accountElement);
  const tokenInput = createElement("input", {
    type: "password",
    required: true,
    pattern: "\\s*[!-~]+\\s*",
    autofocus: true,
  });
  const actionStatus = new ActionStatus();
  const signIn = () =>
    actionStatus.runAction("Signing in…", async () => {
      await sendRequest("POST", "/v1/session", undefined, {
        Authorization: `Bearer ${tokenInput.value.trim()}`,
      });
      // The cookie is HttpOnly, so this flag records that there is a session to sign out of.
      localStorage.setItem("signed-in", "yes");
      onSignedIn();
    });
  const content = createForm(
    signIn,
    createField("Token", tokenInput),
    createElement("button.primary", {}, "Sign in"),
    actionStatus.element,
  );
  return createElement(
    "div.narrow",
    {},
    createPanel("Sign in", createNote("Give this server's KINSPACE_TOKEN."), content),
  );
}

async function signOut() {
  await sendRequest("DELETE", "/v1/session");
  localStorage.removeItem("signed-in");
  location.reload();
}

/**
 * Render the collection selector and, after a sign-in, the sign-out button.
 * @param {CollectionInfo[]} collections
 * @param {CollectionClient} currentCollection
 * @param {string} viewName
 */
export function renderAccountControls(collections, currentCollection, viewName) {
  const names = new Set([...collections.map((collection) => collection.name), currentCollection.name]);
  const navigateToView = (name, targetViewName) =>
    (location.hash = new CollectionClient(name).getViewLink(targetViewName));
  const collectionSelect = createSelect(
    [...names].map((name) => [name, name]),
    {
      value: currentCollection.name,
      onchange: () => navigateToView(collectionSelect.value, viewName),
    },
  );
  const promptForCollection = () => {
    const name = prompt("The new collection's name")?.trim();
    if (name) navigateToView(name, "overview");
  };
  setChildren(
    accountElement,
    createField("Collection", collectionSelect),
    createElement("button", { onclick: promptForCollection, ariaLabel: "New collection" }, "New"),
    localStorage.getItem("signed-in") && createElement("button", { onclick: signOut }, "Sign out"),
  );
}
