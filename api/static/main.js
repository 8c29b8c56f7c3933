// The entry point of the owner's page: routes the URL fragment to a view, and polls the collection's status.
//
// A view's `mount(root, collection, status)` may return a callback, which receives the status at each poll.
// The view is mounted again whenever the result of its `getMountKey(status)` changes.

import { CollectionClient, requestJson } from "./lib/api.js";
import { createElement, renderIfChanged, setChildren } from "./lib/dom.js";
import { createNotice } from "./lib/notices.js";
import { createSignInForm, renderAccountControls } from "./views/account.js";
import { mountMapView } from "./views/map.js";
import { mountOverview } from "./views/overview.js";
import { mountPinView } from "./views/pin.js";
import { mountSearchView } from "./views/search.js";
import { mountStudiesView } from "./views/studies.js";

const POLL_INTERVAL_MILLISECONDS = 1500;
const hasImages = (status) => status.images.total > 0;
const getModelNumbers = (status) => [status.model?.number, status.tagger?.number].join();
const VIEWS = new Map([
  ["map", { title: "Map", mount: mountMapView, getMountKey: getModelNumbers }],
  ["search", { title: "Search", mount: mountSearchView, getMountKey: (status) => status.model?.number }],
  ["pin", { title: "Pin", mount: mountPinView, getMountKey: hasImages }],
  ["ask", { title: "Ask", mount: mountStudiesView, getMountKey: hasImages }],
  ["overview", { title: "Overview", mount: mountOverview, getMountKey: () => true }],
]);

const [main, nav, pollError] = ["main", "nav", "#poll-error"].map((selector) =>
  document.querySelector(selector),
);
let navigationCount = 0;

/** Return the collection and view that the URL fragment names, or their defaults. */
async function resolveRoute() {
  const collections = await requestJson("GET", "/v1/collections");
  const [, collectionName, viewName] = location.hash.split("/").map(decodeURIComponent);
  const defaultCollection = collections.find((candidate) => candidate.name === "default") ?? collections[0];
  const collection = new CollectionClient(collectionName || (defaultCollection?.name ?? "default"));
  const hasModel = collections.some((candidate) => candidate.name === collection.name && candidate.model);
  return {
    collections,
    collection,
    viewName: VIEWS.has(viewName) ? viewName : hasModel ? "map" : "overview",
  };
}

function renderHeader({ collections, collection, viewName }) {
  document.title = `${VIEWS.get(viewName).title} · ${collection.name} · Kinspace`;
  const createViewLink = ([name, { title }]) =>
    createElement(
      "a",
      { href: collection.getViewLink(name), ariaCurrent: name === viewName ? "page" : null },
      title,
    );
  const hadFocus = nav.contains(document.activeElement);
  setChildren(nav, [...VIEWS].map(createViewLink));
  if (hadFocus) /** @type {HTMLElement} */ (nav.querySelector("[aria-current]")).focus();
  renderAccountControls(collections, collection, viewName);
}

/** Mount the current route's view, and poll until the next navigation or a 401 response. */
async function handleNavigation() {
  const navigationId = ++navigationCount;
  let route, mountedView;

  async function pollStatus() {
    route ??= await resolveRoute();
    const status = await route.collection.fetchStatus();
    if (navigationId !== navigationCount) return;
    const { mount, getMountKey } = VIEWS.get(route.viewName);
    if (!mountedView) renderHeader(route);
    if (!mountedView || mountedView.mountKey !== getMountKey(status)) {
      const root = createElement("div.stack");
      setChildren(main, createElement("h1.visually-hidden", {}, VIEWS.get(route.viewName).title), root);
      mountedView = { mountKey: getMountKey(status), update: await mount(root, route.collection, status) };
    }
    await mountedView.update?.(status);
  }

  setChildren(main, createNotice("busy", "Loading…"));
  while (navigationId === navigationCount) {
    const error = document.hidden && mountedView ? null : await pollStatus().catch((error) => error);
    if (navigationId !== navigationCount) return;
    renderIfChanged(
      pollError,
      error?.status === 401 ? "" : (error?.message ?? ""),
      (text) => text && createNotice("error", text),
    );
    if (error?.status === 401) {
      setChildren(nav);
      return setChildren(main, createSignInForm(handleNavigation));
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MILLISECONDS));
  }
}

addEventListener("hashchange", handleNavigation);
handleNavigation();
