// Pairs of runs side by side, as `relay diff` aligned them.

const SAME_ROWS_SHOWN = 2;

const CONTEXT_CHARACTERS = 120;

/** Unchanged text. If it is long, a button replaces its middle until it is clicked. */
function renderUnchangedText(text) {
  if (text.length < 4 * CONTEXT_CHARACTERS) return text;
  const middle = text.slice(CONTEXT_CHARACTERS, -CONTEXT_CHARACTERS);
  const button = el("button", "quiet", ` … ${plural(middle.length, "unchanged character")} … `);
  button.onclick = () => button.replaceWith(middle);
  return el("span", "", text.slice(0, CONTEXT_CHARACTERS), button, text.slice(-CONTEXT_CHARACTERS));
}

/** The segments of a word diff, each unchanged text or [old, new], for the given sides. */
function renderWordDiff(segments, sides) {
  const node = el("div", "text words");
  for (const segment of segments) {
    if (typeof segment === "string") node.append(renderUnchangedText(segment));
    else for (const side of sides) if (segment[side]) node.append(el(side ? "ins" : "del", "", segment[side]));
  }
  return node;
}

function comparedCell(row, side, run) {
  if (!row.cells[side]) return el("div", "absent");
  const [agents, kind, id, index] = row.cells[side], place = run.spans[index]?.place;
  const head = el("button", "head", el("span", "kind", kind), el("span", "quiet", joined(agents, row.count > 1 && `${row.count} times`)));
  head.onclick = () => place && go(place);
  return el("div", row.isSame ? "" : side ? "added" : "dropped", head,
    row.words ? renderWordDiff(row.words, [side]) : textOf(id) && payload(id, "said", { isProse: true, markdown: place?.step?.markdown }));
}

/** The rows, with each long stretch in which the runs did the same as one item. */
function stretchesOf(rows) {
  const items = [];
  for (let at = 0, end; at < rows.length; at = end) {
    for (end = at + 1; rows[at].isSame && rows[end]?.isSame;) end++;
    const same = rows.slice(at, end), hidden = same.slice(at ? SAME_ROWS_SHOWN : 0, -SAME_ROWS_SHOWN);
    if (hidden.length > 1) same.splice(at ? SAME_ROWS_SHOWN : 0, hidden.length, { hidden });
    items.push(...same);
  }
  return items;
}

function comparisonNode({ runs: numbers, rows, notes }) {
  const pair = numbers.map((it) => data.runs[it]), divergence = rows.find((row) => "divergesAfter" in row);
  const firstChange = divergence ?? rows.find((row) => !row.isSame);
  const rowNode = (row) => row.hidden
    ? fold("same", `${plural(row.hidden.length, "step")} the same`, () => [paged(row.hidden, rowNode, $("compare"))])
    : el("div", `sides${row === firstChange ? " parting" : ""}`, ...pair.map((run, side) => comparedCell(row, side, run)));
  const formatTags = (run) => run?.tags.map(([key, id]) => `${key}=${id ? textOf(id) : "null"}`) ?? [];
  const formatDistinctTags = (side) => formatTags(pair[side]).filter((tag) => !formatTags(pair[1 - side]).includes(tag)).join(" ").slice(0, 120);
  const heading = (run, side) => el("div", "", el("strong", "", `${"AB"[side]}: ${run?.name ?? "no such run"} `), run && badge(run.status),
    run && el("div", "quiet", joined(formatDistinctTags(side), runTime(run), plural(run.modelCalls + run.toolCalls, "call"), atLeast(run) + tokens(run.tokens), `cost ${formatCost(run)}`)));
  return el("div", "comparison", el("div", "sides heading", ...pair.map(heading)),
    el("div", "note", [divergence ? `These runs diverge after ${plural(divergence.divergesAfter, "step")}.`
      : firstChange ? "These runs differ only in their settings." : "These runs did the same.", ...notes].join(" ")),
    paged(stretchesOf(rows), rowNode, $("compare")));
}

function drawComparisons() {
  const { comparisons, runs } = data;
  const folded = (comparison) => {
    const names = comparison.runs.map((it) => runs[it] ? joined(runs[it].name, runs[it].question.slice(0, 60)) : "none");
    return fold("compared", [...new Set(names)].join("  ⇄  "), () => [comparisonNode(comparison)], comparison === comparisons[0]);
  };
  $("compare").replaceChildren(comparisons[1] ? paged(comparisons, folded, $("compare")) : comparisons[0] ? comparisonNode(comparisons[0]) : unknown("Check two runs in the list to compare them."));
}
