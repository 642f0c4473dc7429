// The runs, as run_data.py wrote them, and the places in them that can be selected.

/** The bundle that payload ids refer to: runs, with their texts and links. */
let data;
const activateBundle = (bundle) => data = bundle;
const STATUSES = ["completed", "error", "cancelled", "incomplete", "paused"];

/** A payload's number is negative if it is JSON, and positive if it is text. */
const textOf = (id) => id ? data.getTextBlock(Math.floor(Math.abs(id) / data.blockSize))[Math.abs(id) % data.blockSize] : "";
const jsonOf = (id) => id > 0 ? JSON.stringify(textOf(id)) : textOf(id) || "null";

class Span {
  constructor([depth, name, kind, start, length, status, input, output, uuid, rare], run, index) {
    Object.assign(this, {
      run, index, depth, start, length, input, output, uuid,
      nameId: name, name: textOf(name), kind: textOf(kind), status: STATUSES[status],
    }, rare);
    if (this.status === "incomplete" && run.status === "running") this.status = "running";
  }

  get isOpen() { return this.status === "incomplete" || this.status === "running"; }

  get micros() { return this.isUntimed || this.isOpen ? null : this.length; }

  get hasFailed() { return this.status === "error"; }
}

/**
 * A place is a step, a tool call in a step, or a span that is neither. It has its `run` and its
 * `address` there, and whichever of `span`, `step` and `call` apply. One in a conversation has its
 * `talk`, its step's `index` in that, and the `outer` place that the conversation hangs on.
 */
class Run {
  #index;

  constructor(fields) { Object.assign(this, fields); }

  // Indexed on first use, since a page may hold thousands of runs.
  get spans() { return this.#indexed().spans; }

  get places() { return this.#indexed().places; }

  /** The spans of the model calls, which are numbered in this order. */
  get calls() { return this.#indexed().calls; }

  #indexed() {
    if (this.#index) return this.#index;
    const activeBundle = data;
    activateBundle(this.bundle);
    const outer = [], spans = this.rows.map((row, index) => new Span(row, this, index));
    activateBundle(activeBundle);
    for (const span of spans) {
      span.parent = outer[span.depth - 1];
      if (span.parent) span.parent.hasChildren = true;
      outer[span.depth] = span;
    }
    const calls = spans.filter((span) => span.kind === "llm").sort((a, b) => a.start - b.start);
    calls.forEach((span, index) => span.number = index + 1);
    this.#index = { spans, calls, places: [] };
    const root = this.#add({}, spans[0]);
    if (this.talk) this.#addTalk(this.talk, null, { steps: 0 });
    if (spans[0].place !== root) this.places.shift(); // It is a step of the conversation too.
    for (const span of spans) if (!span.place) this.#add({}, span);
    this.places.forEach((place, order) => place.order = order);
    return this.#index;
  }

  #add(place, span) {
    place.run = this;
    if (span) Object.assign(place, { span, address: span.uuid }).span.place = place;
    this.places.push(place);
    return place;
  }

  #addTalk(talk, outer, counts) {
    const { spans } = this;
    let previous, boundary;
    talk.outer = outer;
    if (spans[talk.span]) spans[talk.span].talk = talk;
    talk.steps.forEach((step, index) => {
      const address = `step-${++counts.steps}`, span = spans[step.span];
      const isOnlyCalls = step.calls && !step.content && !span;
      if (!isOnlyCalls) step.place = this.#add({ address, talk, index, step }, span);
      if (step.kind === "boundary") boundary = (step.followsCall = previous) && step.cause;
      if (step.kind === "answer" && span) {
        Object.assign(span, { previous, boundary, agent: talk.name, isOwn: !outer });
        [previous, boundary] = [span, null];
      }
      step.calls?.forEach((call, position) => {
        const place = { address: `${address}.${position + 1}`, talk, index, step, call };
        call.place = this.#add(place, spans[call.span]);
        call.talks?.forEach((inner) => this.#addTalk(inner, call.place, counts));
      });
      step.talks?.forEach((inner) => this.#addTalk(inner, step.place ?? step.calls[0].place, counts));
    });
  }
}

function createBundle(fields, readTextBlock) {
  const textBlocks = [], addresses = new Set();
  const bundle = { ...fields, depths: [], getTextBlock: (index) => textBlocks[index] ??= readTextBlock(index) };
  fields.links.forEach(([before], link) => bundle.depths.push(link ? bundle.depths[before] + 1 : 0));
  bundle.runs = fields.runs.map((run, order) => {
    // Two recordings of one test have the same ids.
    const address = addresses.has(run.id) ? `${run.id}~${order}` : run.id;
    addresses.add(address);
    return new Run({ ...run, address, bundle });
  });
  return bundle;
}

const [dataElement, ...textElements] = $("data").children;
const embeddedBundle = activateBundle(createBundle(JSON.parse(dataElement.textContent), (index) => JSON.parse(textElements[index].textContent)));

/** What is shown now. Only the modules change this. */
const state = { view: "", place: null, run: "", query: "", filter: "", sort: "", grouping: "", pair: [], baseline: "", candidate: "" };
