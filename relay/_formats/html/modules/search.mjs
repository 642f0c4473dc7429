// Finds text and failures in the runs that the filter selects.

import { findRun, go, invalidateViews, navigationEvents, views } from "./navigation.mjs";
import { getRunSelection } from "./run_list.mjs";
import { createTaskSequence, reportError, server, source } from "./source.mjs";

const DEBOUNCE_MS = 150;
/** The other candidate runs are requested only if the search passes these. */
const INITIAL_CANDIDATE_COUNT = 200;
/** A shorter query would occur in most generated ids by chance. */
const MIN_ID_QUERY_LENGTH = 6;
const GENERATED_ID = /\b(?:[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}|(?=\d*[a-f])[\da-f]{16,}|(?:chatcmpl|call|toolu|msg|resp|req|fc|rs)[-_](?=[a-z_]*\d)\w{8,})\b/g;
const BASE64_IMAGE = /(?:iVBORw0KGgo|\/9j\/|R0lGOD|UklGR)[\w+/=]{32,}/g;
/** @type {Record<string, string>} */
const ESCAPES = { n: "\n", t: "\t", r: "\r", '"': '"', "/": "/" };

const searchInput = /** @type {HTMLInputElement} */ ($("search"));
const startSearch = createTaskSequence();
/** @type {WeakMap<Bundle, Map<number, string>>} */
const searchTextCaches = new WeakMap();
/** The matches of `state.query` in each run that has been searched. @type {WeakMap<LoadedRun, RunPlace[]>} */
let matchesByRun = new WeakMap();
/** The runs that may match, in the order of the list. @type {string[]} */
let candidates = [];
/** The last match that typing selected. Back skips it, but not the step where the search began. @type {RunPlace | null} */
let typedMatch = null;

/** Returns the lowercase forms of `text`: as recorded, without JSON escapes, and as it is displayed. @param {string} text */
function toSearchText(text) {
  const recorded = text.replace(BASE64_IMAGE, "");
  // A run of backslashes matches even without an escape after it, which keeps the scan linear.
  const unescaped = recorded.replace(/\\+(?:u([\da-fA-F]{4})|([ntr"/]))?/g,
    (match, code, letter) => code ? String.fromCharCode(parseInt(code, 16)) : ESCAPES[letter] ?? match);
  const displayed = removeControls(unescaped).replace(/" ?: ?/g, ": ").replace(/[*`]+/g, "");
  return [...new Set([recorded, recorded.replaceAll("\\\\", "\\"), unescaped, displayed])].join("\0").toLowerCase();
}

/** @param {string} searchText */
function containsQuery(searchText) {
  const { query } = state;
  return searchText.includes(query) && (query.length >= MIN_ID_QUERY_LENGTH || searchText.replace(GENERATED_ID, "\0").includes(query));
}

/** @param {string} text */
export const matchesQuery = (text) => Boolean(state.query) && containsQuery(toSearchText(text));

/** Highlights the first match that spans several text nodes, such as a key and its value. @param {HTMLElement} body */
export function markMatchAcrossNodes(body) {
  const start = body.textContent.toLowerCase().indexOf(state.query), nodes = /** @type {Text[]} */ ([]);
  if (start < 0) return;
  for (const walker = document.createTreeWalker(body, NodeFilter.SHOW_TEXT); walker.nextNode();) nodes.push(/** @type {Text} */ (walker.currentNode));
  let offset = 0;
  for (const node of nodes) {
    const from = Math.max(start - offset, 0), to = Math.min(start + state.query.length - offset, node.length);
    offset += node.length;
    if (from >= to) continue;
    const range = new Range();
    range.setStart(node, from);
    range.setEnd(node, to);
    range.surroundContents(el("mark"));
  }
}

/** @param {LoadedRun} run */
function searchRun(run) {
  const cache = searchTextCaches.get(run.bundle) ?? new Map();
  searchTextCaches.set(run.bundle, cache);
  /** @param {(ContentIds | undefined)[]} contents */
  const hasMatch = (...contents) => contents.flat().some((id) => {
    if (typeof id !== "number") return id?.url && matchesQuery(id.url);
    if (!cache.has(id)) cache.set(id, toSearchText(textOf(id)));
    return containsQuery(cache.get(id));
  });
  /** @param {RunSpan} span */
  const matchesSpan = (span) => containsQuery(span.uuid) || hasMatch(span.nameId, span.input, span.output, span.error, span.traceback, span.metadata)
    || span.scores?.some((score) => matchesQuery(score.join(" ")));
  /** @param {RunCall} call */
  const matchesCall = (call) => hasMatch(call.arguments, call.result, call.shown) || matchesQuery(`${call.name} ${call.id ?? ""}`);
  const labels = [...run.tags.map(([key, id]) => `${key}=${textOf(id)}`), ...run.scores.map((score) => score.join("="))];
  const isRunMatch = matchesQuery([run.id, run.notes ?? "", ...labels].join(" "));
  // The details of the first span include those of the run.
  const places = run.places.filter(({ span, step, call }) => (span?.index === 0 && isRunMatch) || (span && matchesSpan(span))
    || (call ? matchesCall(call) : step && hasMatch(step.content, step.reasoning, step.prefill))
    || (call ?? step)?.talks?.some((talk) => talk.isMissing && matchesQuery(talk.name)));
  if (places.length) return places;
  // Every request repeats the conversation, so a request counts only if no step matches.
  const call = run.calls.find(({ request, previous }) => request && (fieldsOf(request).some(([name, id]) => matchesQuery(name) || hasMatch(id))
    || hasMatch(messagesOf(request, previous?.request?.link).map(([, id]) => id))));
  return call ? [call.place] : [];
}

/** @param {LoadedRun} run */
export function listMatches(run) {
  if (!state.query) return [];
  if (!matchesByRun.has(run)) {
    activateBundle(run.bundle);
    matchesByRun.set(run, searchRun(run));
    activateBundle((state.place?.run ?? run).bundle);
  }
  return matchesByRun.get(run) ?? [];
}

/** @param {LoadedRun} run */
const listFailures = (run) => run.places.filter(({ span }) => span?.hasFailed && !span.isPropagated);

/**
 * Returns the next of `listPlaces` in the runs that may contain `text`, wrapping around, and those
 * runs. A `step` of -1 goes backwards, and 0 also accepts the selected place.
 * @param {string | null} text @param {(run: LoadedRun) => RunPlace[]} listPlaces @param {number} step @param {() => boolean} isLatest
 */
async function findNextPlace(text, listPlaces, step, isLatest) {
  const current = views.get(state.view)?.draw ? state.place : null;
  /** @param {LoadedRun} run */
  const listOrdered = (run) => step < 0 ? listPlaces(run).toReversed() : listPlaces(run);
  /** @param {string[]} addresses @param {boolean} isComplete Only a complete list wraps around. */
  async function searchRuns(addresses, isComplete) {
    const ordered = step < 0 ? addresses.toReversed() : addresses, runIndex = current ? ordered.indexOf(current.run.address) : -1;
    if (!isComplete && runIndex < 0 && (step < 0 || (step > 0 && current))) return null;
    const next = current && runIndex >= 0 && listOrdered(current.run).find(({ order }) => step ? step * (order - current.order) > 0 : order >= current.order);
    if (next) return next;
    for (const address of [...ordered.slice(runIndex + 1), ...isComplete ? ordered.slice(0, runIndex + 1) : []]) {
      const run = address === current?.run.address ? current.run : findRun(await source.loadRuns({ run: address }), address);
      if (!isLatest()) break;
      const place = run && listOrdered(run)[0];
      if (place) return place;
    }
    return null;
  }
  const limit = server ? INITIAL_CANDIDATE_COUNT : undefined;
  let addresses = await source.findRuns(getRunSelection(), text, limit), place = await searchRuns(addresses, addresses.length !== limit);
  if (!place && addresses.length === limit && isLatest()) {
    addresses = await source.findRuns(getRunSelection(), text);
    place = await searchRuns(addresses, true);
  }
  return { place, addresses };
}

function drawMatchCount() {
  const { place, query } = state, addresses = new Set(candidates);
  // The server's runs are searched one at a time, so only the matches in the open run are known.
  const searchedRuns = server ? place ? [place.run] : [] : embeddedBundle.runs;
  const matches = searchedRuns.filter((run) => addresses.has(run.address)).flatMap(listMatches);
  const position = (place && matches.indexOf(place) + 1) || "–", scope = server && candidates.length > 1 ? " in this run" : "";
  $("matches").textContent = !query ? "" : matches.length ? `${position} of ${number(matches.length)}${scope}` : server && candidates.length ? "" : "no matches";
}

/** Selects the next match, the previous one if `step` is -1, or the nearest one if it is 0. @param {number} step */
export async function goToMatch(step) {
  const query = searchInput.value.trim().toLowerCase(), isNewQuery = query !== state.query, isLatest = startSearch();
  if (!isNewQuery && !step) return;
  if (isNewQuery) {
    state.query = query;
    matchesByRun = new WeakMap();
    invalidateViews();
  }
  try {
    if (query && server) $("matches").textContent = "searching…";
    const { place: match, addresses } = query ? await findNextPlace(query, listMatches, isNewQuery ? 0 : step, isLatest) : { place: null, addresses: [] };
    if (!isLatest()) return;
    candidates = match ? addresses : [];
    const replace = isNewQuery && state.place !== null && state.place === typedMatch;
    if (isNewQuery && match && match !== state.place) typedMatch = match;
    if (match) go(match, { view: "conversation", replace });
    else if (views.get(state.view)?.draw) go(state.place, { replace: true });
  } catch (error) {
    reportError(error);
  }
  if (isLatest()) drawMatchCount();
}

/** Selects the next failure, or the previous one if `step` is -1. @param {number} step */
export async function goToFailure(step) {
  const isLatest = startSearch();
  try {
    const { place } = await findNextPlace(null, listFailures, step, isLatest);
    if (isLatest()) go(place, { view: "conversation" });
  } catch (error) {
    reportError(error);
  }
}

/** @type {ReturnType<typeof setTimeout>} */
let debounceTimer;
searchInput.addEventListener("input", () => {
  clearTimeout(debounceTimer);
  debounceTimer = setTimeout(goToMatch, DEBOUNCE_MS, 0);
});
navigationEvents.addEventListener("navigate", drawMatchCount);
