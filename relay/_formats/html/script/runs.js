// The figures of the run that is open.

const total = (counts) => counts?.[0] == null && counts?.[1] == null ? null : counts[0] + counts[1];
const atLeast = (run) => run.uncounted && total(run.tokens) != null ? "≥ " : "";

function drawSummary(run) {
  const [input, output, cached] = run.tokens;
  const figures = [
    [badge(run.status), run.name],
    [run.status === "running" ? "…" : runTime(run), run.start == null ? "no times were recorded" : date(run.start)],
    [number(run.modelCalls), "model calls"],
    [number(run.toolCalls), "tool calls"],
    [number(run.failures), "failed", run.failures > 0 && "bad"],
    run.modelCalls && [atLeast(run) + compact(input), "tokens in"],
    run.modelCalls && [atLeast(run) + compact(output), "tokens out"],
    input && cached && [`${Math.round(100 * cached / input)}%`, "cached"],
    run.modelCalls && [formatCost(run), "cost"],
    "judgeCost" in run && [formatCost({ cost: run.judgeCost }), "judge cost"],
    ...run.scores.map(([name, value]) => [scoreText(value), name, "score"]),
  ];
  $("summary").replaceChildren(...figures.filter(Boolean).map(
    ([value, label, style]) => el("div", "", el("b", style, value), el("span", "", label))));
}
