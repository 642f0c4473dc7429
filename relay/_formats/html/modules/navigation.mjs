// The current view and selection, and the URL fragment that encodes them.

import { redrawPreservingState } from "./redraw.mjs";
import { createTaskSequence, reportError, server, source } from "./source.mjs";

/**
 * A view is a tab and the element `NAME-view`. One without `draw` does not depend on a run.
 * @typedef {object} View
 * @property {() => boolean} [isAvailable]
 * @property {() => Partial<RunRequest>} [getRequest] What the view needs beside the selected run.
 * @property {(run: LoadedRun) => unknown} [getSubject] `draw` is called when this changes. By default it is the run.
 * @property {(run: LoadedRun) => void} [draw]
 * @property {(run: LoadedRun, previous: LoadedRun) => void} [update] Replaces `draw` for a live update.
 * @property {(place: RunPlace, stay: boolean) => void} [reveal]
 * @property {() => void} [show] Called each time a view without `draw` is navigated to.
 * @property {boolean} [hasSummary]
 */

/**
 * With `stay` the conversation does not scroll, and with `replace` Back skips the entry. While a key
 * `isHeld` the URL is not written, since browsers limit the rate of that.
 * @typedef {{ view?: string, stay?: boolean, replace?: boolean, isHeld?: boolean }} NavigationOptions
 */

/** @type {Map<string, View>} */
export const views = new Map();
/** Dispatches "navigate" after each change of `state`, and "leave" before a history entry is added. */
export const navigationEvents = new EventTarget();
// A frame in a notebook has no URL of its own, and Back belongs to the notebook.
export const hasUrl = location.protocol !== "about:";

/** @type {Map<View, unknown>} */
const drawnSubjects = new Map();
const startNavigation = createTaskSequence();

export const invalidateViews = () => drawnSubjects.clear();
export const listPanes = () => [...document.querySelectorAll(/** @type {"div"} */ (".pane"))].filter((pane) => pane.offsetParent);

/** @param {{ run: { address: string }, address?: string }} place @param {string} view */
export function formatFragment({ run, address }, view) {
  const { filter, sort, grouping, pair: [a, b], baseline, candidate } = state;
  const parameters = { view, run: run.address, at: address ?? "", filter, sort, group: grouping, a, b, baseline, candidate };
  return `#${new URLSearchParams(Object.entries(parameters).filter(([, value]) => value))}`;
}

export function writeUrl(replace = false) {
  if (!hasUrl || !$("missing").hidden) return;
  const fragment = formatFragment(state.place?.run.address === state.run ? state.place : { run: { address: state.run } }, state.view);
  if (fragment === location.hash) return;
  if (replace) return history.replaceState(history.state, "", fragment);
  navigationEvents.dispatchEvent(new Event("leave"));
  history.pushState(null, "", fragment);
}

/** @param {string} name @param {string} missingMessage Displayed instead of the view. */
function displayView(name, missingMessage = "") {
  const hasChanged = name !== state.view, hadFocus = document.activeElement?.closest(".view, #tabs"), view = views.get(name);
  state.view = name;
  for (const tab of $("tabs").querySelectorAll("button")) {
    const tabName = tab.dataset.view ?? "";
    tab.ariaSelected = String(tabName === name);
    tab.hidden = !(views.get(tabName)?.isAvailable?.() ?? true);
    $(`${tabName}-view`).hidden = tabName !== name || Boolean(missingMessage);
  }
  Object.assign($("missing"), { textContent: missingMessage, hidden: !missingMessage });
  $("summary").hidden = !view?.hasSummary || Boolean(missingMessage);
  $("sidebar").hidden = !view?.draw || Boolean(missingMessage);
  $("download").hidden = !server || !view?.hasSummary || Boolean(missingMessage);
  // In a notebook the frame moves the focus that it has, and never takes it from a cell.
  if (hasChanged && (hadFocus || (hasUrl && document.activeElement === document.body))) listPanes()[0]?.focus({ preventScroll: true });
}

/** @param {NavigationOptions} options */
function finishNavigation({ replace, isHeld }) {
  reportError(null);
  if (!isHeld) writeUrl(replace);
  navigationEvents.dispatchEvent(new Event("navigate"));
}

/** Selects a step of a loaded run. @param {RunPlace | null | undefined} place @param {NavigationOptions} options */
export function go(place, options = {}) {
  if (!place) return;
  startNavigation();
  const { view: name = state.view, stay = false } = options, view = views.get(name), { run } = place;
  activateBundle(run.bundle);
  if (run !== state.place?.run) drawSummary(run);
  // The conversation and the session both draw the run's steps, and each step has only one node.
  if (name !== state.view && [name, state.view].includes("session")) invalidateViews();
  Object.assign(state, { place, run: run.address });
  displayView(name);
  const subject = view?.getSubject?.(run) ?? run;
  if (view && drawnSubjects.get(view) !== subject) {
    drawnSubjects.set(view, subject);
    view.draw?.(run);
  }
  view?.reveal?.(place, stay);
  drawDetail(place);
  finishNavigation(options);
}

/** @param {string} address @param {string} viewName @returns {RunRequest} */
function buildRequest(address, viewName) {
  return { run: address, ...views.get(viewName)?.getRequest?.() };
}

/** @param {Bundle} bundle @param {string} address */
export const findRun = (bundle, address) => bundle.runs.find((run) => run.address === address);

/** @param {LoadedRun} run @param {string | null | undefined} address */
const findPlace = (run, address) => run.places.find((place) => place.address === address) ?? run.places[0];

/**
 * Shows a view of the run `address`, at the step `at`. An empty address selects the first run of the list.
 * @param {string} address @param {NavigationOptions & { at?: string | null }} options
 */
export async function openRun(address, options = {}) {
  const { view: name = state.view } = options, isLatest = startNavigation(), view = views.get(name);
  if (!view?.draw) {
    state.run = address;
    displayView(name);
    view?.show?.();
    return finishNavigation(options);
  }
  try {
    address ||= (await source.listRuns({ filter: state.filter, sort: state.sort || source.defaultSort }, 0, 1)).rows[0]?.address ?? "";
    const request = buildRequest(address, name), bundle = await source.loadRuns(request);
    if (!isLatest()) return;
    const absentAddress = [request.run, request.versus].find((each) => each !== undefined && !findRun(bundle, each));
    const run = findRun(bundle, address) ?? bundle.runs[0];
    if (absentAddress === undefined) {
      const at = options.at ?? (state.place?.run.address === address ? state.place.address : null);
      return go(findPlace(run, at), { ...options, view: name });
    }
    Object.assign(state, { place: null, run: address, view: name });
    if (!options.replace) writeUrl();
    const reason = server ? "this store. It may have been deleted, or not written yet" : "this page";
    displayView(name, absentAddress ? `The run ${absentAddress} is not in ${reason}.` : "There is no run to show.");
    navigationEvents.dispatchEvent(new Event("navigate"));
  } catch (error) {
    if (isLatest()) reportError(error);
  }
}

/** @param {string} name */
export function showView(name) {
  if (views.get(name)?.isAvailable?.() ?? true) void openRun(state.run, { view: name });
}

/** Shows what the URL fragment encodes. @param {string} defaultView */
export function applyUrl(defaultView) {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const [requestedView, run, filter, sort, grouping, a, b] = ["view", "run", "filter", "sort", "group", "a", "b"].map((key) => parameters.get(key) ?? "");
  const [baseline, candidate] = ["baseline", "candidate"].map((key) => parameters.get(key) ?? "");
  Object.assign(state, { filter, sort, grouping, pair: a && b ? [a, b] : [], baseline, candidate });
  const view = views.has(requestedView) ? requestedView : run ? "conversation" : defaultView;
  const firstCompared = embeddedBundle.runs[embeddedBundle.comparisons[0]?.runs[0] ?? -1]?.address;
  return openRun(run || (view === "compare" && (a || firstCompared)) || "", { view, at: parameters.get("at") ?? "", replace: true });
}

/** Resolves when no mouse button is down, since a redraw would cancel a click or a drag. */
function waitForPointerRelease() {
  return new Promise(function checkPointer(resolve) {
    if (document.querySelector("main:active, #detail:active")) setTimeout(checkPointer, 50, resolve);
    else resolve(null);
  });
}

/** Reloads the displayed runs, and redraws them in place if they have changed. */
export async function refreshRun() {
  const { view: name, run: address } = state, view = views.get(name), previous = state.place?.run;
  if (!server || !view?.draw) return;
  const request = buildRequest(address, name);
  const bundle = await server.loadRuns(request, previous?.bundle), run = findRun(bundle, address);
  if (bundle === previous?.bundle) return;
  await waitForPointerRelease();
  if (state.view !== name || state.run !== address || state.place?.run !== previous) return;
  if (!run || !previous) return run || previous || !address ? applyUrl(name) : undefined;
  activateBundle(bundle);
  const place = state.place = findPlace(run, state.place?.address);
  invalidateViews();
  drawnSubjects.set(view, view.getSubject?.(run) ?? run);
  redrawPreservingState(listPanes(), () => {
    drawSummary(run);
    (view.update ?? view.draw)?.(run, previous);
    drawDetail(place);
  });
  place.node?.classList.add("chosen");
  navigationEvents.dispatchEvent(new Event("navigate"));
}
