// What was said and done, step by step, with each subagent folded under what started it.

const TALK_TITLES = {
  agent: "Subagent", tool: "Side conversation in the tool", side: "Side conversation",
  summariser: "Side conversation: summary", evaluator: "Evaluator", guardrail: "Guardrail",
};
const ENDINGS = {
  error: "failed", cancelled: "was cancelled", paused: "is paused, and waits for a person",
  incomplete: "never ended: the recording stops before it did",
};
const EARLY_STOPS = { truncated: "This response was truncated", refused: "The model or its provider refused to answer" };

/** A step or a call. Its heading is a link to its place. */
function card(className, kind, place, heading, ...children) {
  const head = Object.assign(el("a", "head", ...heading), { href: addressOf(place, "conversation") });
  head.onclick = (event) => {
    if (event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    go(place, { stay: true });
  };
  place.node = el("div", `${className} ${place.span?.status ?? ""}`, head, ...children);
  Object.assign(place.node.dataset, { kind, address: place.address });
  return place.node;
}

function stepNode(step) {
  const inner = [...(step.calls ?? []).map(callNode), ...(step.talks ?? []).map(talkFold)];
  if (!step.place) return el("div", step.isCopied && "copied", ...inner);
  const { span } = step.place, isAnswer = step.kind === "answer" && span;
  const prose = { isProse: step.kind !== "mark", markdown: step.markdown };
  if (step.cause) {
    const words = step.kind === "boundary" ? `The context begins anew here (${step.cause})` : `The context changes here (${step.cause})`;
    return card("step boundary", "system", step.place, [words], ...step.content ? contentNodes(step.content, "said", prose) : [], ...inner);
  }
  const label = { mark: "mark", aside: "aside", input: "input", output: "output" }[step.kind] ?? step.source;
  const facts = isAnswer ? [`turn ${span.turn}`, span.isOpen ? took(span) : `took ${took(span)}`, tokens(span.tokens), (span.cost ?? span.costLowerBound) != null && formatCost(span)] : [];
  const heading = [
    el("span", "kind", label), span && el("strong", "", isAnswer ? `#${span.number} ${span.name}` : span.name),
    el("span", "quiet", joined(...facts, step.isCopied && "earlier context")), ...badgesOf(span),
  ];
  const lines = step.source === "system" ? 4 : 24;
  return card(`step${step.isCopied ? " copied" : ""}`, isAnswer ? "llm" : step.kind === "mark" ? "mark" : step.source, step.place, heading,
    step.lacksRequest && unknown("The request was not recorded"),
    step.reasoning && payload(step.reasoning, "reasoning", { ...prose, lines: 4 }),
    ...step.prefill ? contentNodes(step.prefill, "reasoning", { isProse: true }) : [],
    step.kept && unknown(`${plural(step.kept, "step")} of the earlier context, unchanged`),
    ...step.content && !step.kept ? contentNodes(step.content, "said", { ...prose, lines }) : [],
    isAnswer && span.earlyStop && el("div", "note", joined(EARLY_STOPS[span.earlyStop], span.finishReason && `finish reason: ${span.finishReason}`)),
    isAnswer && span.isWithheld && unknown("The answer was not recorded"),
    isAnswer && span.error && payload(span.error, "error"), ...inner);
}

function resultNodes(call, span, lines = 8) {
  const nodes = [
    span?.error && payload(span.error, "error", { lines }),
    span?.status === "paused" && (span.question ? payload(span.question) : unknown("Waiting for a person")),
    ...call.result ? contentNodes(call.result, "", { lines }) : [span?.output && payload(span.output, "", { lines })],
    ...call.shown ? [el("div", "caption", "The model was shown"), ...contentNodes(call.shown, "", { lines })] : [],
  ].filter(Boolean);
  const isRepeated = span?.error && [call.result, span.output].some((id) => textOf(id) === textOf(span.error));
  if (isRepeated) nodes.splice(1, 1);
  if (call.isPairingInferred) nodes.push(el("div", "caption", "Inferred: this result names no call, and this was the only call without a result"));
  if (nodes.length) return nodes;
  if (span?.status === "running") return [unknown("No result yet")];
  return [unknown(span?.status === "completed" && !span.isWithheld ? "It returned nothing" : "No result was recorded")];
}

function callNode(call) {
  const { span } = call.place, kind = span?.kind ?? (call.name ? "tool" : "result");
  const heading = [
    el("span", "kind", kind), el("strong", "", call.name),
    el("span", "quiet", joined(call.attempt && `attempt ${call.attempt.join(" of ")}`, span && !span.isOpen && `took ${took(span)}`, !call.name && "of no known call")),
    ...badgesOf(span), call.isError && !span?.hasFailed && badge("error"),
  ];
  const given = call.name && el("div", "",
    call.arguments ? payload(call.arguments) : unknown(span?.isWithheld ? "Not recorded" : "No arguments"),
    ...call.ranWith ? [el("div", "caption", "It ran with"), payload(call.ranWith)] : []);
  return card(`call${call.isError ? " error" : ""}`, kind, call.place, heading,
    el("div", "pair", given, el("div", "", ...resultNodes(call, span))), ...(call.talks ?? []).map(talkFold));
}

function talkFold(talk) {
  if (talk.isMissing) return el("div", "note", `The subagent ${talk.name} is in another file, which was not found.`);
  const title = TALK_TITLES[talk.role], span = talk.outer.run.spans[talk.span];
  const heading = [
    ["side", "summariser"].includes(talk.name) ? title : `${title} ${talk.name}`,
    el("span", "quiet", ` ${joined(plural(talk.steps.length, "step"), formatTotals(talk.totals))} `), ...span === talk.outer.span ? [] : badgesOf(span),
  ];
  return talk.fold = fold(`subagent ${talk.role}`, heading, () => [talkNode(talk, span)]);
}

function talkNode(talk, span) {
  talk.list = paged(talk.steps, stepNode, $("talk"));
  const ending = ENDINGS[span?.status];
  // A step already says how it ended, if the conversation is nothing but that step.
  talk.ending = ending && !span.place.step && el("div", `note ${span.status}`, `${span.name} ${ending}.`,
    span.error && payload(span.error), span.question && payload(span.question));
  return el("div", "", talk.list, talk.ending);
}

function drawConversation(run) {
  const lacks = run.dropped == null ? "some of it never ended, or is missing" : `the recorder lost ${plural(run.dropped, "event")} during it`;
  $("talk").replaceChildren(el("div", "",
    !run.isComplete && (run.status !== "running" || run.dropped != null) && el("div", "note", `This run is incomplete: ${lacks}.`),
    run.talk ? talkNode(run.talk, run.spans[run.talk.span]) : unknown("No model or tool was called here.")));
  $("talk").scrollTop = 0;
}

/** Draws and unfolds all that is around a place in a conversation. */
function nodeOf(place) {
  unfold(place.talk);
  const step = place.talk.list.nodeAt(place.index);
  return place.node?.isConnected ? place.node : step;
}

function unfold(talk) {
  if (!talk.outer) return;
  nodeOf(talk.outer);
  talk.fold.open = true;
  talk.fold.fill();
}

function revealStep(place, stay) {
  $("talk").querySelector(".chosen")?.classList.remove("chosen");
  const held = place.span?.talk;
  if (!place.talk && held?.outer) unfold(held);
  const node = place.talk ? nodeOf(place) : held?.outer && held.fold;
  node?.classList.add("chosen");
  if (node && !stay) scrollWithin($("talk"), node.querySelector("mark") ?? node);
}
