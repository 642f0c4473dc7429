// The filter, and the totals, chart and groups of the runs that it selects.

import { navigationEvents, views, writeUrl } from "./navigation.mjs";
import { loadRows, showRows } from "./run_list.mjs";
import { COMMENT_NAME } from "./scoring.mjs";
import { server, source } from "./source.mjs";

const MAX_GROUP_ROWS = 200;
const MIN_CHART_SLOTS = 24;
const STATUS_TERM = /(?<=^|\s)status=(\S+)/, AGE_TERM = /(?<=^|\s)start>=(\d+[mhd])(?=\s|$)/;
const TIME_TERMS = /(?<=^|\s)start[<>]=?\S+/g;

const filterInput = /** @type {HTMLInputElement} */ ($("filter"));
const [statusSelect, ageSelect, groupingSelect, metricSelect] = ["status", "age", "grouping", "metric"].map((id) => /** @type {HTMLSelectElement} */ ($(id)));
const failureButton = /** @type {HTMLButtonElement} */ ($("next-failure"));
let controller = new AbortController(), pendingLoad = Promise.resolve();
/** @type {Statistics | null} */
let statistics = null;
let loadedKey = "", isRefreshing = false, isStale = false;

/** @param {number | null} seconds */
const formatSeconds = (seconds) => seconds === null ? "–" : duration(seconds * 1e6);
/** @param {StatisticsRow} row */
const formatErrorRate = ({ runs, errors }) => runs && errors !== null ? `${Number((100 * errors / runs).toPrecision(3))}%` : "–";
/** @param {StatisticsRow} row */
const formatTokens = (row) => total(row.tokens) === null ? "–" : number(total(row.tokens));
/** @param {StatisticsRow} row */
const formatKnownCost = (row) => (row.cost ?? row.costLowerBound) === null ? "–" : formatCost(row);
/** @param {StatisticsRow} row */
const listScores = (row) => row.scores.filter(([name]) => !COMMENT_NAME.test(name));
/** @param {string} text */
const quoteTerm = (text) => /^[^\s"'<>=!]+$/.test(text) ? text : text.includes('"') ? `'${text}'` : `"${text}"`;

/** The formatter of each figure that the chart can show. @type {Record<"runs" | "cost" | "tokens", (value: number) => string>} */
const METRICS = {
  runs: (count) => plural(count, "run"),
  cost: (cost) => formatCost({ cost, costLowerBound: null }),
  tokens: (count) => plural(count, "token"),
};

/** Replaces the children of the element `id`, unless that would change nothing but the reader's selection. @param {string} id @param {Node[]} children */
function updateChildren(id, children) {
  const current = $(id).childNodes;
  if (current.length !== children.length || children.some((child, index) => !child.isEqualNode(current[index]))) $(id).replaceChildren(...children);
}

/** @param {StatisticsRow} totals */
function drawTotals(totals) {
  const tiles = [
    [number(totals.runs ?? 0), "runs"], [formatErrorRate(totals), "error rate", totals.errors ? "bad" : ""],
    [formatSeconds(totals.p50), "p50 time"], [formatSeconds(totals.p95), "p95 time"],
    [formatTokens(totals), "tokens"], [formatKnownCost(totals), "cost"],
    ...listScores(totals).map(([name, mean, runCount]) => [scoreText(mean), `mean ${name} (${number(runCount)}/${number(totals.runs)})`, "score"]),
  ];
  updateChildren("totals", tiles.map(([value, label, style]) => el("div", "", el("b", style, value), el("span", "", label))));
  failureButton.disabled = !totals.failures;
  failureButton.textContent = totals.failures ? `Next failure (${number(totals.failures)})` : "Next failure";
}

/** @param {Statistics} statistics */
function drawChart({ buckets, bucketSeconds }) {
  $("chart").hidden = !buckets.length;
  if (!buckets.length) return;
  const metric = /** @type {keyof typeof METRICS} */ (metricSelect.value), format = METRICS[metric];
  const width = bucketSeconds * 1e6, end = buckets[buckets.length - 1].start + width;
  const slotCount = Math.max((end - buckets[0].start) / width, MIN_CHART_SLOTS), start = end - slotCount * width;
  const peak = Math.max(...buckets.map((bucket) => bucket[metric])), scale = 100 / (peak || 1);
  const bars = buckets.map((bucket) => {
    const x = (bucket.start - start) / width, errorCount = metric === "runs" ? bucket.errors : 0;
    /** @param {string} className @param {number | null} value */
    const createBar = (className, value) => {
      const height = value ? Math.max(value * scale, 2) : 0;
      return shape("rect", { class: className, x: x + 0.08, width: 0.84, y: 100 - height, height });
    };
    const range = [bucket.start, bucket.start + width].map((micros) => new Date(micros / 1e3).toISOString().replace(".000", ""));
    return shape("g", { "data-terms": `start>=${range[0]} start<${range[1]}` },
      shape("title", {}, joined(date(bucket.start), format(bucket[metric]), errorCount && plural(errorCount, "error"))),
      shape("rect", { class: "slot", x, width: 1, height: 100 }), createBar("value", bucket[metric]), createBar("errors", errorCount));
  });
  updateChildren("bars", [shape("svg", { viewBox: `0 0 ${slotCount} 100`, preserveAspectRatio: "none", role: "img", "aria-label": "The runs over time" }, ...bars)]);
  updateChildren("chart-axis", [date(start), `${duration(width)} per bar, up to ${format(peak)}`, date(end)].map((label) => el("span", "", label)));
}

/** @param {StatisticsRow} row @param {string} name */
function formatMeanScore(row, name) {
  const score = row.scores.find(([key]) => key === name);
  return score ? `${scoreText(score[1])} (${number(score[2])}/${number(row.runs)})` : "–";
}

/** @param {StatisticsRow[]} groups */
function drawGroups(groups) {
  const { grouping } = state, tagKey = grouping.startsWith("tag:") ? grouping.slice("tag:".length) : null;
  const rows = groups.slice(0, MAX_GROUP_ROWS), scoreNames = new Set(rows.flatMap(listScores).map(([name]) => name));
  const unit = tagKey ? "Run" : "Call";
  /** @type {[string, (row: StatisticsRow) => string][]} */
  const columns = [
    ["Calls", (row) => number(row.calls)], ["Failed", (row) => number(row.failures)],
    [`${unit} p50`, (row) => formatSeconds(row.p50)], [`${unit} p95`, (row) => formatSeconds(row.p95)],
    ["Tokens", formatTokens], ["Cost", formatKnownCost],
  ];
  if (tagKey) columns.unshift(["Runs", (row) => number(row.runs)], ["Error rate", formatErrorRate]);
  for (const name of scoreNames) columns.push([name, (row) => formatMeanScore(row, name)]);
  /** @param {string} name */
  const createName = (name) => {
    if (!tagKey || name === "(none)" || name.startsWith("[")) return name; // A filter matches a list's items, not the list.
    const link = el("button", "link", name);
    link.dataset.terms = `${quoteTerm(tagKey)}=${quoteTerm(name)}`;
    return link;
  };
  $("groups").hidden = !grouping;
  updateChildren("groups", [el("table", "",
    groups.length > rows.length && el("caption", "quiet", `Only the ${rows.length} groups with the most calls are listed.`),
    el("thead", "", el("tr", "", el("th", "", tagKey ?? grouping), ...columns.map(([title]) => el("th", "", title)))),
    el("tbody", "", ...rows.map((row) => el("tr", "", el("td", "", createName(row.name)), ...columns.map(([, format]) => el("td", "", format(row)))))))]);
}

/** For a new filter or grouping, a quick preview comes first. @param {boolean} preview */
async function loadStatistics(preview) {
  const { filter, grouping } = state;
  controller.abort();
  const { signal } = controller = new AbortController();
  loadedKey = JSON.stringify([filter, grouping]);
  // The list reports the same error.
  const result = await source.computeStatistics({ filter, grouping, preview }, signal).catch(() => null);
  if (signal.aborted) return;
  $("overview").ariaBusy = result ? null : "true";
  if (!result) return;
  statistics = result;
  $("preview-note").hidden = !result.isPreview;
  drawTotals(result.totals);
  drawChart(result);
  drawGroups(result.groups);
  if (result.isPreview) await loadStatistics(false);
}

/** Reloads the statistics after the store has changed. A slow query is repeated less often. */
export async function refreshStatistics() {
  isStale = true;
  if (isRefreshing) return;
  for (isRefreshing = true; isStale;) {
    // The latest load may be replaced while it is awaited.
    for (let load; load !== pendingLoad;) await (load = pendingLoad);
    const startTime = performance.now();
    isStale = false;
    await (pendingLoad = loadStatistics(false));
    await new Promise((resolve) => setTimeout(resolve, 2 * (performance.now() - startTime)));
  }
  isRefreshing = false;
}

function syncControls() {
  if (filterInput.value !== state.filter) filterInput.value = state.filter;
  statusSelect.value = STATUS_TERM.exec(state.filter)?.[1] ?? "";
  ageSelect.value = AGE_TERM.exec(state.filter)?.[1] ?? "";
  groupingSelect.value = state.grouping;
  for (const select of [statusSelect, ageSelect, groupingSelect]) select.selectedIndex = Math.max(select.selectedIndex, 0);
  if (loadedKey === JSON.stringify([state.filter, state.grouping])) return;
  $("overview").ariaBusy = "true";
  pendingLoad = loadStatistics(true);
}

/** @param {string} filter */
function applyFilter(filter, replace = false) {
  state.filter = filter;
  writeUrl(replace);
  syncControls();
  void loadRows();
}

/** Removes the terms that match `pattern` from the filter, and appends `terms`. @param {RegExp | string} pattern @param {string} terms */
const replaceTerms = (pattern, terms) => applyFilter(`${state.filter.replace(pattern, "").trim()} ${terms}`.trim());

/** @param {Event} event */
const getClickedTerms = ({ target }) => /** @type {Element} */ (target).closest("[data-terms]")?.getAttribute("data-terms");

/** @type {ReturnType<typeof setTimeout>} */
let debounceTimer;
filterInput.addEventListener("input", () => {
  state.filter = filterInput.value;
  clearTimeout(debounceTimer);
  debounceTimer = setTimeout(() => applyFilter(state.filter, true), server ? 200 : 50);
});
statusSelect.addEventListener("change", () => replaceTerms(STATUS_TERM, statusSelect.value && `status=${statusSelect.value}`));
ageSelect.addEventListener("change", () => replaceTerms(TIME_TERMS, ageSelect.value && `start>=${ageSelect.value}`));
groupingSelect.addEventListener("change", () => {
  state.grouping = groupingSelect.value;
  applyFilter(state.filter);
});
metricSelect.addEventListener("change", () => statistics && drawChart(statistics));
$("overview").addEventListener("click", (event) => {
  const terms = getClickedTerms(event);
  if (terms && !` ${state.filter} `.includes(` ${terms} `)) replaceTerms($("bars").contains(/** @type {Node} */ (event.target)) ? TIME_TERMS : "", terms);
});
$("runs").addEventListener("page", (event) => {
  const { tagKeys } = /** @type {CustomEvent<RunPage>} */ (event).detail;
  updateChildren("tag-groupings", tagKeys.map((key) => new Option(`By ${key}`, `tag:${key}`)));
  if (state.grouping && !groupingSelect.value) groupingSelect.value = state.grouping;
});
navigationEvents.addEventListener("navigate", syncControls);
views.set("runs", { show: showRows });
