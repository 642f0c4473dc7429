// The list of runs. It holds only the rows near the viewport, and loads others as it scrolls.

import { getScore } from "./filter.mjs";
import { hasUrl, navigationEvents, openRun, writeUrl } from "./navigation.mjs";
import { COMMENT_NAME } from "./scoring.mjs";
import { createTaskSequence, reportError, server, showError, source } from "./source.mjs";

const ROW_HEIGHT = 28;
/** The number of rows that are loaded on each side of the viewport. */
const MARGIN_ROWS = 40;
/** Browsers limit the height of an element. */
const MAX_LISTED_RUNS = 500_000;
/** A slow selection shows the rows found by this timeout, and is repeated with longer ones. */
const FIRST_TIMEOUT_MS = 350, TIMEOUT_FACTOR = 6;
const MAX_SCORE_COLUMNS = 4;
const MAX_TAGS_WIDTH = 380, TAG_CHARACTER_WIDTH = 6.5;

/** @typedef {{ title: string, width: string, sortKey?: string, isNumeric?: boolean, getCell: (row: RunRow) => Child[] }} Column */

const pane = $("runs"), heading = el("div", "line heading"), spacer = el("div", "spacer");
const compareButton = /** @type {HTMLButtonElement} */ ($("compare-runs"));
const startLoad = createTaskSequence();
/** The runs that are checked for a comparison. @type {string[]} */
let checkedAddresses = [];
/** @type {RunPage & { offset: number, key: string }} */
let page = { key: "", offset: 0, count: 0, totalCount: 0, rows: [], tagKeys: [], scoreNames: [] };
/** @type {Column[]} */
let columns = [];
/** The row elements by their data, so that an update keeps those that did not change. @type {Map<string, HTMLElement>} */
let rowElements = new Map();
/** A hidden pane has no scroll position, so it is stored here. */
let scrollTop = 0;
let pendingLoadCount = 0;
let controller = new AbortController();
/** The timeout of the next request for rows, or 0 for none. */
let timeout = 0;
/** It only grows, so that the columns stay in place while the list scrolls. */
let tagsWidth = 0;

export const getRunSelection = () => ({ filter: state.filter, sort: state.sort || source.defaultSort });
const getSelectionKey = () => JSON.stringify(getRunSelection());
const getFirstIndex = () => Math.floor(scrollTop / ROW_HEIGHT);
export const countVisibleRows = () => Math.ceil((pane.clientHeight || innerHeight) / ROW_HEIGHT);

/** @param {RunRow} row */
function createCheckbox({ address, name }) {
  const checkbox = Object.assign(el("input"), { type: "checkbox", checked: checkedAddresses.includes(address), ariaLabel: `Compare ${name}` });
  checkbox.addEventListener("click", (event) => {
    event.stopPropagation();
    checkedAddresses = checkbox.checked ? [...checkedAddresses.slice(-1), address] : checkedAddresses.filter((each) => each !== address);
    drawRows();
  });
  return checkbox;
}

/** A tag wraps out of view as a whole, and the tooltip has them all. @param {RunRow} row */
function createTagList({ tags }) {
  const labels = tags.map(([key, text]) => `${key}=${text}`);
  return Object.assign(el("div", "tags", ...labels.flatMap((label, index) => [index > 0 && " ", el("span", "tag", label)])), { title: labels.join("\n") });
}

/** Returns the width of the leading tags that fit in `MAX_TAGS_WIDTH` as a whole. @param {RunRow} row */
function measureTags({ tags }) {
  let width = 40;
  for (const [index, [key, text]] of tags.entries()) {
    const nextWidth = Math.round(width + (key.length + text.length + 3) * TAG_CHARACTER_WIDTH);
    if (nextWidth > MAX_TAGS_WIDTH) return index ? width : MAX_TAGS_WIDTH;
    width = nextWidth;
  }
  return width;
}

/** @returns {Column[]} */
function buildColumns() {
  const scoreNames = page.scoreNames.filter((name) => !COMMENT_NAME.test(name)).slice(0, MAX_SCORE_COLUMNS);
  tagsWidth = Math.max(tagsWidth, ...page.rows.map(measureTags));
  /** @type {(Column | false | null)[]} */
  const candidates = [
    server && { title: "", width: "30px", getCell: (row) => [createCheckbox(row)] },
    { title: "Started", sortKey: "start", width: "196px", getCell: (row) => [el("span", "quiet", date(row.start))] },
    { title: "Run", sortKey: "name", width: "minmax(90px, 2fr)", getCell: (row) => [Object.assign(el("b", "", row.name), { title: row.name })] },
    { title: "First question", sortKey: "question", width: "minmax(120px, 4fr)", getCell: (row) => [Object.assign(el("span", "", row.question), { title: row.question })] },
    { title: "Status", sortKey: "status", width: "140px", getCell: (row) => [badge(row.status), row.failures > 0 && el("span", "bad", ` ${row.failures} failed`)] },
    page.tagKeys.length > 0 && { title: "Tags", sortKey: "tags", width: `minmax(${tagsWidth}px, 2fr)`, getCell: (row) => [createTagList(row)] },
    ...scoreNames.map((name) => ({
      title: name, sortKey: `score:${name}`, width: "72px", isNumeric: true, getCell: (/** @type {RunRow} */ row) => [scoreText(getScore(row, name) ?? "")],
    })),
    { title: "Time", sortKey: "seconds", width: "76px", isNumeric: true, getCell: (row) => [row.status === "running" ? "…" : runTime(row)] },
    { title: "Tokens", sortKey: "tokens", width: "80px", isNumeric: true, getCell: (row) => [atLeast(row) + number(total(row.tokens))] },
    { title: "Cost", sortKey: "cost", width: "90px", isNumeric: true, getCell: (row) => [formatCost(row)] },
  ];
  return candidates.filter((column) => !!column);
}

/** @param {Column} column */
function createHeading({ title, sortKey, isNumeric }) {
  if (!sortKey) return el("div", "", title);
  const { sort } = getRunSelection(), direction = ["asc", "desc"].find((each) => sort === `${sortKey}:${each}`);
  const isDescending = direction ? direction === "asc" : isNumeric;
  const sortButton = button(isNumeric ? "numeric" : "", title, () => {
    state.sort = `${sortKey}:${isDescending ? "desc" : "asc"}`;
    writeUrl(true);
    void loadRows();
  });
  return Object.assign(sortButton, { title, ariaSort: direction ? `${direction}ending` : null });
}

function drawHeading() {
  columns = buildColumns();
  const key = JSON.stringify([columns, getRunSelection().sort]), focusIndex = [...heading.children].findIndex((child) => child === document.activeElement);
  if (heading.dataset.key === key) return;
  heading.dataset.key = key;
  heading.replaceChildren(...columns.map(createHeading));
  /** @type {HTMLElement | undefined} */ (heading.children[focusIndex])?.focus();
  pane.style.setProperty("--columns", columns.map(({ width }) => width).join(" "));
  pane.style.setProperty("--least", `${columns.reduce((sum, { width }) => sum + Number(/\d+/.exec(width)), 0)}px`);
  rowElements.clear();
}

/** @param {RunRow} row */
function createRow(row) {
  const cells = columns.map(({ getCell, isNumeric }) => Object.assign(el("div", isNumeric && "numeric", ...getCell(row)), { role: "gridcell" }));
  const element = Object.assign(el("div", "line", ...cells), { role: "row" });
  element.addEventListener("click", () => openRun(row.address, { view: "conversation" }));
  return element;
}

function drawRows() {
  const first = Math.max(getFirstIndex() - 4, page.offset), previousElements = rowElements;
  const rows = page.rows.slice(first - page.offset, Math.max(getFirstIndex() + countVisibleRows() + 4 - page.offset, 0));
  rowElements = new Map(rows.map((row, index) => {
    const key = server ? JSON.stringify(row) : row.address, element = previousElements.get(key) ?? createRow(row);
    element.style.top = `${(first + index) * ROW_HEIGHT}px`;
    element.ariaSelected = String(element.classList.toggle("chosen", state.run ? row.address === state.run : first + index === 0));
    for (const checkbox of element.querySelectorAll("input")) checkbox.checked = checkedAddresses.includes(row.address);
    return [key, element];
  }));
  const elements = [...rowElements.values()];
  for (const child of Array.from(spacer.children)) if (!elements.includes(/** @type {HTMLElement} */ (child))) child.remove();
  elements.forEach((element, index) => spacer.children[index] === element || spacer.insertBefore(element, spacer.children[index]));
  compareButton.disabled = checkedAddresses.length < 2;
}

function drawProblems() {
  const { problems = [] } = page, warning = $("store-warning");
  const text = problems.length ? `The store has ${plural(problems.length, "damaged frame")}, so runs or steps may be missing. ${problems[0]}` : "";
  warning.hidden = !text;
  if (warning.textContent !== text) warning.textContent = text;
}

function drawPage() {
  const { count, totalCount, isCountLowerBound, isPartial, textQueries = [] } = page;
  drawProblems();
  drawHeading();
  spacer.style.height = `${Math.min(count, MAX_LISTED_RUNS) * ROW_HEIGHT}px`;
  if (pane.offsetParent) {
    if (pane.scrollTop !== scrollTop) pane.scrollTop = scrollTop;
    scrollTop = pane.scrollTop;
  }
  drawRows();
  $("run-count").textContent = joined(`${isCountLowerBound ? "At least " : ""}${number(count)} of ${plural(totalCount, "run")}`, isPartial && "searching…", count > MAX_LISTED_RUNS && `the first ${number(MAX_LISTED_RUNS)} are listed`);
  $("runs-tab").textContent = `Runs (${number(totalCount)})`;
  $("no-runs").hidden = totalCount > 0 || !server;
  $("no-matches").hidden = count > 0 || isPartial || !$("no-runs").hidden;
  $("no-matches").textContent = !textQueries.length ? "No runs to show."
    : `No run matches. Searched as text: "${textQueries.join('", "')}". To compare a tag, a score or a figure, write NAME=VALUE.`;
  pane.dispatchEvent(new CustomEvent("page", { detail: page }));
}

/** Returns the number of rows by which the first visible row has moved in `next`. @param {typeof page} next */
function measureShift(next) {
  const anchor = page.rows[getFirstIndex() - page.offset], index = next.rows.findIndex((row) => row.address === anchor?.address);
  if (!scrollTop || !anchor) return 0;
  return index >= 0 ? next.offset + index - getFirstIndex() : getRunSelection().sort === "start:desc" && !page.isCountLowerBound ? next.count - page.count : 0;
}

/** Loads the rows around the viewport. If runs were added above it, the same runs stay in view. */
export async function loadRows(initialScrollTop = 0) {
  const key = getSelectionKey(), isLatest = startLoad(), isNewSelection = key !== page.key;
  const offset = Math.max(Math.floor((isNewSelection ? initialScrollTop : scrollTop) / ROW_HEIGHT) - MARGIN_ROWS, 0);
  pendingLoadCount++;
  if (isNewSelection) pane.ariaBusy = "true";
  controller.abort();
  const { signal } = controller = new AbortController();
  try {
    // A partial page would remove rows from a selection that is completely displayed.
    timeout = isNewSelection ? FIRST_TIMEOUT_MS : page.isPartial ? timeout : 0;
    do {
      const next = { ...await source.listRuns(getRunSelection(), offset, countVisibleRows() + 2 * MARGIN_ROWS, timeout, signal), key, offset };
      if (!isLatest()) return;
      if (pane.offsetParent) scrollTop = pane.scrollTop;
      const isRestoring = isNewSelection && (key !== page.key || !page.rows.length);
      scrollTop = isRestoring ? initialScrollTop : Math.max(scrollTop + (page.isPartial ? 0 : measureShift(next)) * ROW_HEIGHT, 0);
      page = next;
      pane.ariaBusy = page.isPartial ? "true" : null;
      showError("filter-error", null);
      drawPage();
      timeout *= TIMEOUT_FACTOR;
    } while (page.isPartial && key === getSelectionKey());
  } catch (error) {
    if (!isLatest()) return;
    showError("filter-error", error);
    // These describe the previous filter.
    $("run-count").textContent = "";
    $("no-matches").hidden = true;
    return;
  } finally {
    pendingLoadCount--;
  }
  await loadMissingRows();
}

/** Does nothing during another load, which checks again when it ends. */
async function loadMissingRows() {
  const first = getFirstIndex(), end = Math.min(first + countVisibleRows(), page.count);
  const isMissing = first < end && (first < page.offset || end > page.offset + page.rows.length);
  // A page that is already centred on the viewport has every row that exists.
  if (isMissing && !pendingLoadCount && page.offset !== Math.max(first - MARGIN_ROWS, 0)) await loadRows();
}

/** Reloads the rows after the store has changed. */
export async function refreshRows() {
  await loadRows(page.key ? 0 : history.state?.listScrollTop);
}

/** Shows the list for the current filter and sort order, at the position that it last had. */
export function showRows() {
  if (getSelectionKey() !== page.key) return loadRows(hasUrl ? history.state?.listScrollTop : 0);
  drawPage();
  return loadRows();
}

/** Returns the index of the selected run or, if it is not found, of the first visible run. */
async function findSelectedIndex() {
  /** @param {RunPage} runPage */
  const findIndex = ({ rows }) => rows.findIndex((row) => row.address === state.run);
  if (findIndex(page) >= 0) return page.offset + findIndex(page);
  const index = state.run ? findIndex(await source.listRuns(getRunSelection(), 0, MAX_LISTED_RUNS)) : -1;
  return index >= 0 ? index : getFirstIndex();
}

/** Selects the run `distance` rows from the selected one. @param {number} distance @param {import("./navigation.mjs").NavigationOptions} options */
export async function moveRunSelection(distance, options) {
  try {
    if (getSelectionKey() !== page.key) await loadRows();
    const index = Math.max(Math.min(await findSelectedIndex() + distance, page.count - 1, MAX_LISTED_RUNS - 1), 0);
    const row = page.rows[index - page.offset] ?? (await source.listRuns(getRunSelection(), index, 1)).rows[0];
    if (!row) return;
    const top = index * ROW_HEIGHT;
    pane.scrollTop = scrollTop = Math.min(Math.max(scrollTop, top - (countVisibleRows() - 3) * ROW_HEIGHT), top);
    await openRun(row.address, { ...options, replace: options.replace || (options.view ?? state.view) === "runs" });
    await loadMissingRows();
  } catch (error) {
    reportError(error);
  }
}

function saveScrollTop() {
  if (hasUrl) history.replaceState({ listScrollTop: scrollTop }, "");
}

pane.append(heading, spacer);
pane.addEventListener("scroll", () => {
  if (!pane.offsetParent) return;
  scrollTop = pane.scrollTop;
  drawRows();
  void loadMissingRows();
}, { passive: true });
pane.addEventListener("scrollend", saveScrollTop);
new ResizeObserver(drawRows).observe(pane);
navigationEvents.addEventListener("leave", saveScrollTop);
compareButton.hidden = !server;
compareButton.addEventListener("click", () => {
  state.pair = checkedAddresses;
  void openRun(state.pair[0], { view: "compare" });
});
