// What a model call was sent, and how that differs from the call before it.

/** The links of a request's messages, in order. Each is [the link before, the message, its meaning]. */
function messagesOf(request, stopAt = 0) {
  const links = [];
  for (let link = request.link; link && link !== stopAt; link = data.links[link][0]) links.push(data.links[link]);
  return links.reverse();
}

const messageCount = (span) => span.request ? data.depths[span.request.link] : null;
const fieldsOf = (request) => JSON.parse(textOf(request.fields));

/** The `added` and `dropped` links. Null if either request is unknown. */
function changesOf({ request, previous }) {
  if (!request || (previous && !previous.request)) return null;
  const added = messagesOf(request, previous?.request.link);
  if (!previous || request.isPartial || added[0]?.[0] === previous.request.link) return { added, dropped: [] };
  const without = (links, others) => {
    const counts = new Map();
    for (const [, , meaning] of others) counts.set(meaning, (counts.get(meaning) ?? 0) + 1);
    return links.filter(([, , meaning]) => !(counts.set(meaning, counts.get(meaning) - 1).get(meaning) >= 0));
  };
  const [before, now] = [messagesOf(previous.request), messagesOf(request)];
  return { added: without(now, before), dropped: without(before, now) };
}

function requestJson(request) {
  const messages = `[${messagesOf(request).map(([, id]) => jsonOf(id))}]`;
  return `{${fieldsOf(request).map(([name, id]) => `${JSON.stringify(name)}:${name === request.key ? messages : jsonOf(id)}`)}}`;
}

function requestSections(span) {
  const { request, previous } = span, all = messagesOf(request), changes = changesOf(span);
  const since = previous ? ` since #${previous.number}` : "";
  const messages = (className, title, links, isOpen) => {
    const first = links.findIndex(([, id]) => matches(textOf(id)));
    const draw = ([, id]) => payload(id, "boxed", { lines: 14 });
    return links.length > 0 && fold(className, title, () => [paged(links, draw, $("detail"), first)], isOpen);
  };
  const isNew = changes?.added.some(([, id]) => matches(textOf(id)));
  const before = new Map(previous?.request ? fieldsOf(previous.request) : []), fields = fieldsOf(request);
  const isChanged = ([name, id]) => previous?.request && before.get(name) !== id;
  const others = fields.filter(([name]) => name !== request.key);
  const gone = [...before.keys()].filter((name) => !fields.some(([each]) => each === name));
  const changed = [...others.filter(isChanged).map(([name]) => name), ...gone.map((name) => `no ${name}`)];
  return [
    request.isRebuilt && el("p", "quiet", "A trajectory does not hold requests. This one is rebuilt from its steps."),
    request.isPartial && el("p", "quiet", "This request holds only part of the context. The server or the recorder left the rest out."),
    request.edits && fold("edited", `Edited${since}`, () => JSON.parse(textOf(request.edits))
      .flatMap(([path, segments]) => [el("div", "caption", path), renderWordDiff(segments, [0, 1])]), true),
    changes && messages("added", `New${since}: ${plural(changes.added.length, "message")}`, changes.added, true),
    changes && messages("dropped", `Dropped${since}: ${plural(changes.dropped.length, "message")}`, changes.dropped, true),
    messages("", `All ${plural(all.length, "message")}`, all, !changes || (!isNew && all.some(([, id]) => matches(textOf(id))))),
    others.length > 0 && fold("", changed.length ? `Other fields, changed${since}: ${changed.join(", ")}` : "Other fields",
      () => others.flatMap(([name, id]) => [highlighted(el("div", "caption"), name), id ? payload(id, "boxed") : unknown("null")]),
      others.some(([name, id]) => matches(name) || matches(textOf(id)))),
    fold("", "The whole request", () => [textBlock(requestJson(request), "boxed", { isJsonValue: true, lines: 30 })]),
  ];
}
