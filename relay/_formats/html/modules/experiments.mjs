// The comparison of two experiments, whose regressed cases link to their runs side by side.

import { views, writeUrl } from "./navigation.mjs";
import { createTaskSequence, reportError, server } from "./source.mjs";

const pane = $("experiments");
const selects = ["baseline", "candidate"].map((id) => /** @type {HTMLSelectElement} */ ($(id)));
const startLoad = createTaskSequence();
let drawnJson = "";

/** @param {string[][]} rows The header comes first, and each row ends with its verdict. */
function createTable([header, ...rows]) {
  /** @param {string[]} cells */
  const createRow = (cells) => el("tr", /^(better|worse)/.exec(cells.at(-1) ?? "")?.[0], ...cells.map((text) => el("td", "", text)));
  return el("table", "", el("thead", "", el("tr", "", ...header.map((text) => el("th", "", text)))), el("tbody", "", ...rows.map(createRow)));
}

/** Converts the `[-old-]` and `{+new+}` markers of `relay compare` to elements. @param {string} text */
function renderChanges(text) {
  return text.split(/(\[-.*?-\]|\{\+.*?\+\})/s).map((part, index) => index % 2 ? el(part[0] === "[" ? "del" : "ins", "", part.slice(2, -2)) : part);
}

/** @param {CaseRegression} regression @param {ExperimentComparison} comparison */
function createRegression({ case: caseId, changes, firstDifference, pair: [a, b] }, { baseline, candidate }) {
  const link = el("a", "", `Case ${caseId}`);
  link.href = `#${new URLSearchParams({ view: "compare", a, b, baseline, candidate })}`;
  return el("div", "regression", link, el("span", "quiet", changes), el("div", "", ...renderChanges(firstDifference)));
}

/** @param {ExperimentComparison} comparison */
function drawComparison(comparison) {
  const { names, baseline, candidate, message, rows, notes = [], regressions = [] } = comparison;
  for (const [index, selectedName] of [baseline, candidate].entries()) {
    const options = new Set([...names, selectedName]).values().map((name) => new Option(name, name, false, name === selectedName));
    selects[index].replaceChildren(...options);
  }
  pane.replaceChildren(el("div", "",
    el("p", "", message), rows && createTable(rows), ...notes.map((note) => el("p", "quiet", note)),
    regressions.length && el("h3", "", `${plural(regressions.length, "case")} got worse`),
    paged(regressions, (regression) => createRegression(regression, comparison), pane)));
}

/** Loads the comparison if its view is displayed, and redraws it if it has changed. */
export async function refreshExperiments() {
  if (!server || state.view !== "experiments") return;
  const isLatest = startLoad();
  const comparison = await server.compareExperiments(state.baseline, state.candidate).catch(reportError);
  if (!isLatest()) return;
  pane.ariaBusy = null;
  if (!comparison || drawnJson === JSON.stringify(comparison)) return;
  drawnJson = JSON.stringify(comparison);
  drawComparison(comparison);
}

function showExperiments() {
  pane.ariaBusy = "true";
  void refreshExperiments();
}

for (const select of selects) {
  select.addEventListener("change", () => {
    [state.baseline, state.candidate] = selects.map(({ value }) => value);
    writeUrl();
    showExperiments();
  });
}
views.set("experiments", { isAvailable: () => Boolean(server), show: showExperiments });
