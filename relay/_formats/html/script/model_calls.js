// The run's model calls as a table, and the size of their context as a chart.

function changeCell(span) {
  const changes = changesOf(span);
  if (!changes) return UNKNOWN;
  return [`+${changes.added.length}`, changes.dropped.length > 0 && el("span", "bad", ` −${changes.dropped.length}`)];
}

function countColumn(title, value) {
  return { title, width: "72px", numeric: true, value, cell: (span) => number(value(span)) };
}

const callTable = new Table($("calls"), [
  { title: "#", width: "68px", value: (span) => span.number, cell: (span) => `#${span.number}` },
  { title: "Model", width: "minmax(130px, 3fr)", value: (span) => span.name, cell: (span) => [el("span", "name", span.name), ...badgesOf(span), span.boundary && badge(span.boundary, "paused")] },
  { title: "Agent", width: "minmax(64px, 1fr)", value: (span) => span.agent },
  { ...countColumn("Turn", (span) => span.turn), width: "50px" },
  { title: "Time", width: "88px", numeric: true, value: (span) => span.micros, cell: took },
  countColumn("In", (span) => span.tokens?.[0]),
  countColumn("Out", (span) => span.tokens?.[1]),
  { title: "Cost", width: "96px", numeric: true, value: (span) => span.cost, cell: (span) => formatCost(span) },
  countColumn("Cached", (span) => span.tokens?.[2]),
  { ...countColumn("Messages", messageCount), width: "88px" },
  { title: "Change", width: "76px", numeric: true, value: (span) => changesOf(span)?.added.length, cell: changeCell },
], { isChosen: (span) => span === state.place?.span, choose: (span) => go(span.place) });

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/** A bar for each call: its input tokens, or its messages if no call reported tokens. */
function drawContext(calls) {
  const hasTokens = calls.some((span) => span.tokens?.[0] != null);
  const size = (span) => (hasTokens ? span.tokens?.[0] : messageCount(span)) ?? 0;
  const most = calls.reduce((found, span) => Math.max(found, size(span)), 0), slots = Math.max(calls.length, 24);
  const bars = (className, test) => shape("path", {
    class: className,
    d: calls.filter(test).map((span) => `M${span.number - 0.9} 100v${-96 * size(span) / (most || 1)}h.8V100`).join(""),
  });
  const boundaries = calls.filter((span) => span.boundary);
  const lines = boundaries.map(({ number, boundary }) =>
    shape("line", { x1: number - 1, x2: number - 1, y2: 100 }, shape("title", {}, `${boundary} before #${number}`)));
  const chart = shape("svg", { viewBox: `0 0 ${slots} 100`, preserveAspectRatio: "none", role: "img", "aria-label": "The size of the context" },
    shape("rect", { id: "chosen-bar", width: 1, height: 100 }), bars("own", (span) => span.isOwn), bars("other", (span) => !span.isOwn), ...lines);
  chart.onclick = (event) => {
    const { left, width } = chart.getBoundingClientRect();
    go(calls[Math.floor(slots * (event.clientX - left) / width)]?.place);
  };
  const caption = most ? `Context at each call, up to ${plural(most, hasTokens ? "token" : "message")}` : "The size of the context is unknown";
  $("context").replaceChildren(el("figcaption", "quiet", joined(caption,
    calls.some((span) => !span.isOwn) && "pale bars are subagents and side conversations",
    boundaries.length && `dashes: begun anew ${plural(boundaries.length, "time")}`)), chart);
}

function drawCalls(run) {
  drawContext(run.calls);
  callTable.set(run.calls);
}

function revealCall({ span }) {
  $("chosen-bar").setAttribute("x", (span?.number ?? -1) - 1);
  callTable.reveal(span);
}
