// The views of one run, of its session, and of a pair of runs.

import { formatFragment, go, views } from "./navigation.mjs";

/** @type {HTMLElement & { nodeAt(index: number): HTMLElement }} */
let sessionList;

/** @param {LoadedRun} run */
function listSessionRuns({ bundle, sessionId }) {
  return bundle.runs.filter((run) => run.sessionId === sessionId).sort((a, b) => (a.start ?? 0) - (b.start ?? 0));
}

/** @param {LoadedRun} run @param {number} runNumber */
function createSessionTurn(run, runNumber) {
  const [firstPlace] = run.places, steps = run.talk?.steps.filter((step) => !step.isRepeated) ?? [];
  const link = el("a", "", `Run ${runNumber}: ${run.name}`);
  link.href = formatFragment(firstPlace, "conversation");
  link.addEventListener("click", (event) => {
    if (event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    go(firstPlace, { view: "conversation" });
  });
  const { error, isPropagated } = run.spans[0], facts = joined(date(run.start), run.seconds !== null && runTime(run), run.cost !== null && formatCost(run));
  const turn = el("section", "session-run", el("h3", "", link, badge(run.status), el("span", "quiet", facts)),
    paged(steps, stepNode, $("session")), error && !isPropagated && el("div", "note error", textOf(error)));
  turn.dataset.address = run.address;
  return turn;
}

/** @param {LoadedRun} run */
function drawSession(run) {
  const sessionRuns = listSessionRuns(run), [earlierCount, laterCount] = run.bundle.omitted ?? [0, 0];
  sessionList = paged(sessionRuns, (each) => createSessionTurn(each, earlierCount + sessionRuns.indexOf(each) + 1), $("session"));
  /** @param {number} count @param {string} adjective @param {LoadedRun | undefined} nearestRun */
  const createOmissionLink = (count, adjective, nearestRun) => count && nearestRun && Object.assign(
    el("a", "note", `${plural(count, `${adjective} run`)} of this session`), { href: formatFragment({ run: nearestRun }, "session") });
  $("session").replaceChildren(el("div", "",
    el("p", "quiet", joined(`Session ${run.sessionId}`, plural(earlierCount + sessionRuns.length + laterCount, "run"), "resent history is omitted")),
    createOmissionLink(earlierCount, "earlier", sessionRuns[0]), sessionList, createOmissionLink(laterCount, "later", sessionRuns.at(-1))));
}

views.set("conversation", {
  hasSummary: true,
  draw(run) {
    drawTimeline(run);
    drawConversation(run);
  },
  update(run, previous) {
    const { from, to } = shown, foldedIds = new Set(previous.spans.filter((span) => span.isFolded).map((span) => span.uuid));
    for (const span of run.spans) span.isFolded = foldedIds.has(span.uuid);
    drawTimeline(run);
    if (from > 0 || to < previous.length) zoomTo(from, to);
    drawConversation(run);
  },
  reveal(place, stay) {
    revealRow(place.span);
    revealStep(place, stay);
  },
});

views.set("calls", { hasSummary: true, draw: drawCalls, reveal: revealCall });

views.set("compare", {
  isAvailable: () => state.pair.length > 0 || embeddedBundle.comparisons.length > 0,
  getRequest: () => state.pair.length ? { run: state.pair[0], versus: state.pair[1] } : {},
  getSubject: (run) => run.bundle,
  draw: drawComparisons,
});

views.set("session", {
  isAvailable: () => state.place?.run.address === state.run && Boolean(state.place.run.sessionId),
  getRequest: () => ({ session: true }),
  getSubject: (run) => listSessionRuns(run)[0],
  draw: drawSession,
  reveal(place, stay) {
    $("session").querySelector(".chosen")?.classList.remove("chosen");
    const turn = sessionList.nodeAt(listSessionRuns(place.run).indexOf(place.run));
    place.node?.classList.add("chosen");
    if (!stay) scrollWithin($("session"), place.node && turn.contains(place.node) ? place.node : turn);
  },
});
