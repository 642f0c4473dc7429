// The data source of a self-contained page, which has every run.

import { getScore, parseFilter, sortRows } from "./filter.mjs";
import { computeStatistics } from "./statistics.mjs";

/** A shorter query is not searched in ids, as in search.py. */
const MIN_ID_QUERY_LENGTH = 6;

/** @typedef {RunRow & { run: LoadedRun }} EmbeddedRow */

/** Returns `text`, and if it is JSON with escapes, each string in it. @param {number | undefined} id */
function listPayloadTexts(id) {
  const texts = [textOf(id)];
  if (id && id < 0 && texts[0].includes("\\")) JSON.parse(texts[0], (_, value) => (typeof value === "string" && texts.push(value), value));
  return texts;
}

/** Returns the lowercase texts and ids that a filter's words are searched in. @param {EmbeddedRow} row */
function extractSearchText({ run, tags, scores }) {
  const texts = [run.name, ...[...tags, ...scores].map(([key, value]) => `${key}=${value}`)], ids = [run.id];
  const payloadIds = new Set();
  for (const { span, step, call } of run.places) {
    texts.push(span?.name ?? "", call?.name ?? "", ...span?.scores?.flatMap(([name, value, comment]) => [`${name}=${value}`, comment ?? ""]) ?? []);
    ids.push(span?.uuid ?? "", call?.id ?? "");
    const spanIds = span?.kind === "llm" ? [] : [span?.input, span?.output];
    for (const id of [spanIds, span?.error, span?.traceback, step?.content, step?.reasoning, call?.arguments, call?.result, call?.shown].flat()) {
      if (typeof id === "number") payloadIds.add(id);
    }
  }
  return [[...texts, ...[...payloadIds].flatMap(listPayloadTexts)], ids].map((strings) => strings.join("\0").toLowerCase());
}

/** @implements {DataSource} */
export class EmbeddedSource {
  defaultSort = "";
  /** @type {EmbeddedRow[]} */
  #rows = embeddedBundle.runs.map((run) => ({
    ...run, run, tags: run.tags.map(([key, id]) => [key, id ? textOf(id) : "null", id <= 0]),
  }));
  #tagKeys = [...new Set(this.#rows.flatMap((row) => row.tags.map(([key]) => key)))].sort();
  #scoreNames = [...new Set(this.#rows.flatMap((row) => row.scores.map(([name]) => name)))];
  #numericNames = this.#scoreNames.filter((name) => !this.#tagKeys.includes(name) && this.#rows.every((row) => typeof getScore(row, name) !== "string"));
  /** @type {Map<EmbeddedRow, string[]>} */
  #searchTexts = new Map();
  #cached = { key: "", rows: this.#rows, queries: /** @type {string[]} */ ([]) };

  /** @param {EmbeddedRow} row @param {string} query */
  #containsText(row, query) {
    const [text, ids] = this.#searchTexts.get(row) ?? extractSearchText(row), lowercase = query.toLowerCase();
    this.#searchTexts.set(row, [text, ids]);
    return text.includes(lowercase) || (query.length >= MIN_ID_QUERY_LENGTH && ids.includes(lowercase));
  }

  /** @param {RunSelection} selection */
  #selectRows({ filter, sort }) {
    const key = JSON.stringify([filter, sort]);
    if (key !== this.#cached.key) {
      const { predicates, queries } = parseFilter(filter, [...this.#tagKeys, ...this.#scoreNames], this.#numericNames);
      const rows = this.#rows.filter((row) => predicates.every((test) => test(row)) && queries.every((query) => this.#containsText(row, query)));
      this.#cached = { key, rows: sortRows(rows, sort), queries };
    }
    return this.#cached.rows;
  }

  /** @type {DataSource["listRuns"]} */
  async listRuns(selection, offset, limit) {
    const rows = this.#selectRows(selection);
    return {
      count: rows.length, totalCount: this.#rows.length, rows: rows.slice(offset, offset + limit),
      tagKeys: this.#tagKeys, scoreNames: this.#scoreNames, textQueries: this.#cached.queries,
    };
  }

  /** @type {DataSource["computeStatistics"]} */
  async computeStatistics({ filter, grouping }) {
    return computeStatistics(this.#selectRows({ filter, sort: "" }).filter(({ run }) => run.hasContent), grouping);
  }

  /** @type {DataSource["findRuns"]} */
  async findRuns(selection, text, limit) {
    return this.#selectRows(selection).filter((row) => text !== null || row.failures).slice(0, limit).map((row) => row.address);
  }

  async loadRuns() {
    return embeddedBundle;
  }
}
