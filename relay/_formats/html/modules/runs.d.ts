// The runs, the data sources, and the globals of the classic scripts that present them.

type Score = number | boolean | string;
type Tag = [key: string, text: string, isJson: boolean];
type TokenCounts = (number | null)[];

/** The fields that a filter, a sort order and the list of runs read. */
interface RunRow {
  /** The id, with a suffix if an earlier run of an embedded source has the same id. */
  address: string;
  id: string;
  name: string;
  status: string;
  start: number | null;
  seconds: number | null;
  question: string;
  sessionId: string | null;
  tags: Tag[];
  scores: [string, Score][];
  failures: number;
  tokens: TokenCounts;
  uncounted: number;
  cost: number | null;
  costLowerBound: number | null;
}

/** A model or tool call, as statistics count it. */
type CallRecord = [
  grouping: string, name: string, seconds: number | null, failures: number,
  promptTokens: number | null, completionTokens: number | null, knownCost: number | null, unpriced: number,
];

interface LoadedRun extends Omit<RunRow, "tags"> {
  bundle: Bundle;
  tags: [string, number][];
  notes: string | null;
  length: number;
  hasContent: boolean;
  unpriced: number;
  callRecords: CallRecord[];
  /** Present if `relay.evaluate` made the run. */
  inputHash?: string;
  talk: RunTranscript | null;
  spans: RunSpan[];
  places: RunPlace[];
  calls: RunSpan[];
}

interface RunSpan {
  uuid: string; index: number; name: string; nameId: number; kind: string; status: string;
  input: number; output: number; error?: number; traceback?: number; metadata?: number;
  scores?: [string, Score, string | null][];
  request?: { link: number }; previous?: RunSpan;
  place: RunPlace; hasFailed: boolean; isPropagated?: boolean; isFolded?: boolean;
}

type ContentIds = number | (number | { url?: string | null })[];
interface RunTranscript { name: string; span: number | null; steps: RunStep[]; isMissing?: boolean }
interface RunStep {
  content?: ContentIds; reasoning?: number; prefill?: ContentIds; talks?: RunTranscript[]; isRepeated?: boolean;
}
interface RunCall {
  name?: string; id?: string; arguments?: number; result?: ContentIds; shown?: ContentIds; talks?: RunTranscript[];
}

/** A selectable step, tool call or span. */
interface RunPlace {
  run: LoadedRun; address: string; order: number;
  span?: RunSpan; step?: RunStep; call?: RunCall; node?: HTMLElement;
}

/** Runs that share one table of payloads. */
interface Bundle {
  runs: LoadedRun[];
  comparisons: { runs: (number | null)[] }[];
  /** The server's digest of the runs' events. */
  digest?: string;
  /** The number of runs of the session that precede `runs`, and that follow it. */
  omitted?: [number, number];
}

/** The run to load, and optionally its whole session or a second run to compare it with. */
interface RunRequest { run: string; session?: boolean; versus?: string }

interface StatisticsRow {
  name: string;
  runs: number | null;
  /** The number of runs whose status is "error". */
  errors: number | null;
  calls: number;
  failures: number;
  /** The percentiles are of run durations if `runs` is set, and otherwise of call durations. */
  p50: number | null;
  p95: number | null;
  tokens: TokenCounts;
  cost: number | null;
  costLowerBound: number | null;
  scores: [name: string, mean: number, runCount: number][];
}

interface Statistics {
  totals: StatisticsRow;
  groups: StatisticsRow[];
  /** The time buckets that have runs. `start` is in microseconds since the epoch. */
  buckets: { start: number; runs: number; errors: number; tokens: number; cost: number }[];
  bucketSeconds: number;
  /** Whether only the newest runs are counted. */
  isPreview?: boolean;
}

interface RunSelection { filter: string; sort: string }
interface RunPage {
  count: number; totalCount: number; rows: RunRow[]; tagKeys: string[]; scoreNames: string[];
  /** Whether counting stopped at the first run after `rows`. */
  isCountLowerBound?: boolean;
  /** Whether the timeout expired, so that `rows` may be only the first ones. */
  isPartial?: boolean;
  /** The terms of the filter that are searched as text. */
  textQueries?: string[];
  /** A warning for each damaged frame of the store. */
  problems?: string[];
}
interface NewScore { run: string; span: string; name: string; value: Score; comment: string }

interface CaseRegression { case: string; changes: string; firstDifference: string; pair: [string, string] }
/** Without `rows`, `message` says why the experiments cannot be compared. */
interface ExperimentComparison {
  names: string[]; baseline: string; candidate: string; message: string;
  rows?: string[][]; notes?: string[]; regressions?: CaseRegression[];
}

/** Every method rejects with an `Error` whose message is fit to display. */
interface DataSource {
  /** The sort order that applies if the address has none. */
  defaultSort: string;
  /** A source may return fewer rows than a large `limit`. `timeout` is in milliseconds. */
  listRuns(selection: RunSelection, offset: number, limit: number, timeout?: number, signal?: AbortSignal): Promise<RunPage>;
  /** With `preview`, a source may count only the newest runs in order to answer quickly. */
  computeStatistics(query: { filter: string; grouping: string; preview: boolean }, signal: AbortSignal): Promise<Statistics>;
  /** Returns the addresses of the selected runs that may contain `text`, or that have failures if it is null. */
  findRuns(selection: RunSelection, text: string | null, limit?: number): Promise<string[]>;
  loadRuns(request: RunRequest): Promise<Bundle>;
}

declare const state: RunSelection & {
  view: string; place: RunPlace | null; query: string;
  /** The address of the selected run, which may not be loaded. */
  run: string; grouping: string; pair: string[];
  /** The selected experiments. The server chooses one that is empty. */
  baseline: string; candidate: string;
};
declare const embeddedBundle: Bundle & { isServed?: boolean };
declare function createBundle(fields: object, readTextBlock: (index: number) => string[]): Bundle;
declare function activateBundle(bundle: Bundle): void;
declare function textOf(id: number | undefined): string;

declare function number(value: number | null): string;
declare function compact(value: number | null): string;
declare function plural(count: number, noun: string): string;
declare function duration(micros: number): string;
declare function date(micros: number | null): string;
declare function joined(...parts: (string | false | null | undefined | 0)[]): string;
declare function runTime(run: { seconds: number | null }): string;
declare function scoreText(value: Score): string;
declare function formatCost(costs: { cost: number | null; costLowerBound: number | null }): string;
declare function total(counts: TokenCounts): number | null;
declare function atLeast(run: { uncounted: number; tokens: TokenCounts }): string;
declare function badge(label: string, style?: string): HTMLElement;
declare function shape(tag: string, attributes: Record<string, string | number>, ...children: (Node | string)[]): SVGElement;
declare function scrollWithin(pane: HTMLElement, node: Element): void;
declare function paged<Item>(
  items: Item[], draw: (item: Item) => HTMLElement, scroller: HTMLElement,
): HTMLElement & { nodeAt(index: number): HTMLElement };

declare const shown: { run: LoadedRun | null; from: number; to: number };
declare const rowList: { redraw(): void };
declare const callTable: { redraw(): void };
declare function zoomTo(from: number, to: number): void;
declare function drawSummary(run: LoadedRun): void;
declare function drawTimeline(run: LoadedRun): void;
declare function drawConversation(run: LoadedRun): void;
declare function drawCalls(run: LoadedRun): void;
declare function drawComparisons(): void;
declare function drawDetail(place: RunPlace): void;
declare function stepNode(step: RunStep): HTMLElement;
declare function revealRow(span: RunSpan | undefined): void;
declare function revealStep(place: RunPlace, stay: boolean): void;
declare function revealCall(place: RunPlace): void;
declare function fieldsOf(request: object): [string, number][];
declare function messagesOf(request: object, stopAt?: number): number[][];
declare function bindKeys(): void;
