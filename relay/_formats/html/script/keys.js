// The keyboard and the buttons at the top.

/** For each pane that is a list: the list, a place's item in it, and an item's place. */
const LISTS = {
  calls: [callTable, (place) => place.span, (span) => span.place],
  rows: [rowList, (place) => place.span, (span) => span.place],
};
const focusedPane = () => document.activeElement.closest(".pane") ?? listPanes()[0];

function moveIn(id, by, options) {
  if (id === "runs") return moveRunSelection(by, options);
  const [list, itemOf, placeOf] = LISTS[id], item = list.beside(itemOf(state.place), by);
  if (item) go(placeOf(item), options);
}

/** For a span that is no step, the nearest in the timeline that is one. */
function stepBeside({ run, index }, by) {
  const isStep = (span) => span.place.talk;
  return (by > 0 ? run.spans.slice(index).find(isStep) : run.spans.slice(0, index).findLast(isStep) ?? run.spans[0])?.place;
}

function moveStep(by, options) {
  if (state.view === "runs" || LISTS[state.view]) return moveIn(state.view, by, options);
  const { run, order, talk } = state.place;
  const place = talk || order === 0 ? run.places[order + by] : stepBeside(state.place.span, by);
  if (place?.talk || place?.order === 0) go(place, options);
}

function movePane(by) {
  const all = listPanes();
  all.at((all.indexOf(focusedPane()) + by) % all.length).focus();
}

function switchTheme() {
  const root = document.documentElement;
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = isDark ? "light" : "dark";
}

const inTimeline = (action) => () => state.view === "conversation" && action(state.place);
const moveRun = (by) => (options) => moveIn("runs", by, options);

const KEYS = {
  ...Object.fromEntries([...$("tabs").querySelectorAll("[role=tab]")].map((tab, index) => [index + 1, () => showView(tab.dataset.view)])),
  h: () => movePane(-1), l: () => movePane(1),
  j: (options) => moveStep(1, options), k: (options) => moveStep(-1, options),
  "]": moveRun(1), "[": moveRun(-1),
  f: () => goToFailure(1), F: () => goToFailure(-1),
  n: () => goToMatch(1), N: () => goToMatch(-1),
  "+": inTimeline(() => zoom(0.5)), "=": inTimeline(() => zoom(0.5)), "-": inTimeline(() => zoom(2)),
  z: inTimeline(({ span }) => span && zoomToSpan(span)), 0: inTimeline(({ run }) => zoomTo(0, run.length)),
  "/": () => $("search").select(), t: switchTheme,
};

/** In a list these move the selection. In any other pane the browser scrolls with them. */
function listKeys(pane) {
  const page = pane.id === "runs" ? countVisibleRows() - 2 : Math.floor(pane.clientHeight / ROW) - 1, span = state.place?.span;
  const move = (by) => (options) => moveIn(pane.id, by, options);
  return {
    ArrowDown: move(1), ArrowUp: move(-1), PageDown: move(page), PageUp: move(-page), End: move(Infinity), Home: move(-Infinity),
    // Moving by nothing chooses the first row, if the filter has hidden the chosen one.
    ...document.activeElement === pane && pane.id !== "rows" && { Enter: () => moveIn(pane.id, 0, { view: "conversation" }) },
    ...pane.id === "rows" && span && {
      ArrowLeft: () => span.hasChildren && !span.isFolded ? setFolded(span, true) : go(span.parent?.place),
      ArrowRight: () => span.isFolded ? setFolded(span, false) : span.hasChildren && moveIn("rows", 1),
    },
  };
}

function onKey(event) {
  if (event.target.matches("input:not([type=checkbox]), select, textarea")) {
    if (event.key === "Escape") {
      event.preventDefault(); // The browser would empty the box, and leave `n` nothing to find.
      listPanes()[0]?.focus();
    }
    if (event.key === "Enter" && event.target === $("search")) goToMatch(event.shiftKey ? -1 : 1);
    return;
  }
  // There is no pane while the page says that a run is absent.
  const pane = focusedPane(), keys = pane ? { ...KEYS, ...(pane.id === "runs" || LISTS[pane.id]) && listKeys(pane) } : { 1: KEYS[1] };
  if (!Object.hasOwn(keys, event.key) || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  keys[event.key]({ replace: event.repeat, isHeld: event.repeat });
}

function bindKeys() {
  const buttons = { "next-failure": "f", theme: "t", "zoom-in": "+", "zoom-out": "-", "zoom-fit": "0" };
  for (const [id, key] of Object.entries(buttons)) $(id).onclick = () => KEYS[key]();
  document.onkeydown = onKey;
  document.onkeyup = (event) => event.target.matches("input, textarea") || writeUrl(true);
}
