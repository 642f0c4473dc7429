// The run's spans as a tree of bars, which can be folded, zoomed and panned.

const shown = { run: null, from: 0, to: 1 };
const share = (micros) => 100 * (micros - shown.from) / (shown.to - shown.from);

const rowList = new VirtualList($("rows"), (span) => {
  const label = el("div", "label",
    el("span", "fold", span.hasChildren && (span.isFolded ? "▸" : "▾")),
    span.kind !== "function" && el("span", "kind", span.kind),
    el("span", "name", span.number ? `#${span.number} ${span.name}` : span.name),
    span.turn && span.turn !== span.number && el("span", "turn", `turn ${span.turn}`),
    ...badgesOf(span), span.kind !== "mark" && el("span", "quiet", took(span)));
  label.style.paddingLeft = `${10 + Math.min(span.depth, 12) * 12}px`;
  const bar = el("div", "bar"), left = Math.max(share(span.start), -5);
  bar.style.left = left > 99 && left <= 100 ? "calc(100% - 6px)" : `${left}%`;
  bar.style.width = `${Math.max(Math.min(share(span.start + span.length), 105) - left, 0)}%`;
  const isChosen = span === state.place?.span;
  const node = el("div", `row ${span.status}`, label, el("div", "track", bar, span.totals && el("span", "totals", formatTotals(span.totals))));
  Object.assign(node.dataset, { kind: span.kind, span: span.index });
  node.classList.toggle("chosen", isChosen);
  node.classList.toggle("untimed", span.micros == null);
  node.classList.toggle("context-change", Boolean(span.place.step?.cause));
  node.classList.toggle("found", listMatches(span.run).includes(span.place));
  return Object.assign(node, { role: "treeitem", ariaSelected: String(isChosen) });
});

function listRows() {
  let foldedAt = Infinity;
  rowList.set(shown.run.spans.filter((span) => {
    if (span.depth > foldedAt) return false;
    foldedAt = span.isFolded ? span.depth : Infinity;
    return true;
  }));
}

function setFolded(span, isFolded) {
  span.isFolded = isFolded;
  listRows();
}

function drawTimeline(run) {
  shown.run = run;
  $("timeline").style.height = `min(${run.spans.length * ROW + 38}px, 40%)`;
  listRows();
  zoomTo(0, run.length);
}

function revealRow(span) {
  for (let outer = span?.parent; outer; outer = outer.parent) if (outer.isFolded) setFolded(outer, false);
  if (span && (span.start > shown.to || span.start + span.length < shown.from)) {
    const half = (shown.to - shown.from) / 2;
    zoomTo(span.start - half, span.start + half);
  }
  rowList.reveal(span);
}

function zoomTo(from, to) {
  const whole = Math.max(shown.run.length, 10), width = Math.min(Math.max(to - from, 10), whole);
  shown.from = Math.min(Math.max(from, 0), whole - width);
  shown.to = shown.from + width;
  $("ticks").replaceChildren(...shown.run.start == null ? [el("span", "", "order only")] : ticks(width));
  rowList.redraw();
}

function ticks(width) {
  const rough = width / Math.max($("ticks").clientWidth / 110, 1), unit = 10 ** Math.floor(Math.log10(rough));
  const isMinutes = rough > 1e7 && rough < 36e8;
  const steps = isMinutes ? [15e6, 30e6, 6e7, 12e7, 3e8, 6e8, 18e8, 36e8] : [1, 2, 5, 10].map((n) => n * unit);
  const step = steps.find((size) => size >= rough), nodes = [];
  for (let at = Math.ceil(shown.from / step) * step; share(at) < 92; at += step) {
    // Zoomed far in, the times themselves would all read the same.
    const isFine = nodes.length && at > 50 * step;
    nodes.push(el("span", "", at ? isFine ? `+${duration(nodes.length * step)}` : duration(at) : "0"));
    nodes.at(-1).style.left = `${share(at)}%`;
  }
  return nodes;
}

function zoom(factor, around) {
  const { from, to } = shown, { span } = state.place, middle = span && span.start + span.length / 2;
  const centre = around ?? (middle > from && middle < to ? middle : (from + to) / 2);
  zoomTo(centre - (centre - from) * factor, centre + (to - centre) * factor);
}

const zoomToSpan = ({ start, length }) => zoomTo(start - length / 20, start + length * 1.05);
const microsPerPixel = () => (shown.to - shown.from) / $("ticks").clientWidth;

function pan(pixels) {
  const by = pixels * microsPerPixel();
  zoomTo(shown.from + by, shown.to + by);
}

$("timeline").addEventListener("wheel", (event) => {
  if (event.ctrlKey || event.metaKey) {
    const offset = event.clientX - $("ticks").getBoundingClientRect().left;
    zoom(Math.exp(event.deltaY / 300), shown.from + Math.max(offset, 0) * microsPerPixel());
  } else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
    pan(event.deltaX);
  } else {
    return;
  }
  event.preventDefault();
}, { passive: false });

// Rows are redrawn under the pointer, so they are chosen on the way down and not by a click.
$("rows").onmousedown = (event) => {
  const span = shown.run.spans[event.target.closest(".row")?.dataset.span];
  if (!span) return;
  event.preventDefault();
  $("rows").focus();
  if (event.target.matches(".fold")) setFolded(span, !span.isFolded);
  else if (event.detail === 2) zoomToSpan(span);
  else go(span.place);
};
$("rows").onmousemove = (event) => event.buttons === 1 && event.movementX && pan(-event.movementX);
addEventListener("resize", () => state.view === "conversation" && state.place && zoomTo(shown.from, shown.to));
