// Everything that is known about the selected place.

function factList(facts) {
  return el("dl", "", ...facts.filter(([, value]) => value).flatMap(
    ([name, value]) => [highlighted(el("dt"), name), highlighted(el("dd"), value)]));
}

function section(title, id, { isOpen = true, className = "" } = {}) {
  return id && fold("", title, () => [payload(id, `boxed ${className}`, { lines: 40 })], isOpen || matches(textOf(id)));
}

function spanFacts({ span, call }) {
  const { run } = span, [input, output, cached] = span.tokens ?? [], isModel = span.kind === "llm";
  const isTimed = !span.isUntimed || span.hasStart, isFirst = span.index === 0;
  const scores = span.scores ?? (isFirst ? run.scores : []);
  return [
    ["Status", joined(span.status, textOf(span.intercepted))],
    ["Turn", span.turn && `${span.turn} of the agent ${span.agent}`],
    ["Stopped", span.earlyStop && joined(span.earlyStop, span.finishReason)],
    ["Failure", span.isPropagated && "propagated from a step inside this one"],
    ["Totals", formatTotals(span.totals)],
    ["Began", isTimed ? isFirst ? date(run.start) : `${duration(span.start)} into the run` : UNKNOWN],
    ["Ended", span.hasEnd && `${duration(span.start + span.length)} into the run`],
    ["Took", span.kind !== "mark" && took(span)],
    ["First token", span.firstToken != null && duration(span.firstToken * 1e6)],
    ["Tokens", span.tokens ? joined(`${number(input)} in`, cached && `${number(cached)} cached`, `${number(output)} out`) : isModel && UNKNOWN],
    ["Cost", (isModel || span.tokens) && formatCost(span)],
    ["ID", span.uuid],
    ["Call ID", call?.id],
    ["Notes", isFirst && run.notes],
    ["Run", isFirst && run.id !== span.uuid && run.id],
    ...isFirst ? run.tags.map(([key, id]) => [key, textOf(id)]) : [],
    ...scores.map(([name, value, comment]) => [`Score ${name}`, joined(String(value), comment)]),
  ];
}

function spanSections({ span, call }) {
  const isModel = span.kind === "llm", lacks = (words) => el("p", "quiet", words);
  const input = section(isModel ? "Request" : "Input", span.input) || (isModel && lacks("The request was not recorded."));
  return [
    factList(spanFacts({ span, call })),
    span.isWithheld && lacks("Its content was not recorded."),
    section("Error", span.traceback || span.error, { className: "error" }),
    section("Waiting for", span.question),
    ...span.request ? requestSections(span) : [input],
    section(isModel ? "Response" : "Output", span.output) || (isModel && lacks(span.status === "running" ? "No response yet." : "No response was recorded.")),
    call?.shown && fold("", "The model was shown", () => contentNodes(call.shown, "boxed", { lines: 40 }), true),
    section("Metadata", span.metadata, { isOpen: false }),
  ];
}

function stepSections({ step, call }) {
  if (call) {
    return [
      el("p", "quiet", "This is known only from the messages. When and whether it ran was not recorded."),
      factList([["Call ID", call.id]]),
      section("Arguments", call.arguments), fold("", "Result", () => resultNodes(call, null, 40), true),
    ];
  }
  return [
    factList([["Cause", step.cause], ["Context", step.isCopied && "repeated from earlier"]]),
    ...step.content ? contentNodes(step.content, "boxed", { lines: 200, isProse: true, markdown: step.markdown }) : [],
  ];
}

function drawDetail(place) {
  const { span, step, call } = place;
  const kind = span?.kind ?? (call ? call.name ? "tool" : "result" : step.source);
  const title = span ? span.number ? `#${span.number} ${span.name}` : span.name : call?.name || step.kind;
  const node = el("div", span?.status, el("div", "kind", kind), highlighted(el("h2"), title),
    state.view !== "conversation" && button("more", "Open in the conversation", () => go(place, { view: "conversation" })),
    ...span && !step?.cause ? spanSections(place) : stepSections(place));
  node.dataset.kind = kind;
  $("detail").replaceChildren(node);
  $("detail").scrollTop = 0;
  if (node.querySelector("mark")) scrollWithin($("detail"), node.querySelector("mark"));
}
