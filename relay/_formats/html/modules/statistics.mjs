// Statistics of the embedded runs. It mirrors statistics.py, and tests compare it with `relay stats`.

const BUCKET_SECONDS = [1, 5, 30, 60, 300, 900, 3600, 21_600, 86_400, 604_800, 2_419_200, 31_449_600];
const MAX_BUCKET_COUNT = 60;

/** @typedef {RunRow & { run: LoadedRun }} EmbeddedRow */

/** Returns null if no value is known. @param {(number | null)[]} values */
const sumKnown = (values) => values.reduce((sum, value) => value === null ? sum : (sum ?? 0) + value, null);

/** Returns percentiles by nearest rank, to four significant digits. @param {(number | null)[]} durations */
function computePercentiles(durations) {
  const sorted = durations.filter((seconds) => seconds !== null).sort((a, b) => a - b);
  const [p50, p95] = [50, 95].map((percent) => sorted.length ? Number(sorted[Math.ceil(sorted.length * percent / 100) - 1].toPrecision(4)) : null);
  return { p50, p95 };
}

/** @param {number | null} knownCost @param {boolean} isPartial */
function splitCost(knownCost, isPartial) {
  const cost = knownCost && Number(knownCost.toFixed(10));
  return isPartial ? { cost: null, costLowerBound: cost } : { cost, costLowerBound: null };
}

/** @param {string} name @param {CallRecord[]} calls @returns {StatisticsRow} */
function summarizeCalls(name, calls) {
  /** @param {3 | 4 | 5 | 6 | 7} index */
  const sumField = (index) => sumKnown(calls.map((call) => call[index]));
  return {
    name, runs: null, errors: null, calls: calls.length, failures: sumField(3) ?? 0, tokens: [sumField(4), sumField(5)], scores: [],
    ...computePercentiles(calls.map((call) => call[2])), ...splitCost(sumField(6), Boolean(sumField(7))),
  };
}

/** Omits the trials of `relay.evaluate` that are unfinished or superseded, as in trials.py. @param {EmbeddedRow[]} rows */
function selectScoredRows(rows) {
  /** @param {EmbeddedRow} row @param {string[]} keys */
  const encodeTags = (row, keys) => JSON.stringify(keys.map((key) => row.tags.find(([name]) => name === key)?.[1]));
  const trials = rows.filter((row) => row.run.inputHash && !["cancelled", "incomplete", "running"].includes(row.status))
    .sort((a, b) => Number(a.start) - Number(b.start));
  const currentTrials = [...Map.groupBy(trials, (row) => encodeTags(row, ["experiment", "case"])).values()].flatMap((members) => {
    const sameInput = members.filter((row) => row.run.inputHash === members.at(-1)?.run.inputHash);
    return [...new Map(sameInput.map((row) => [encodeTags(row, ["repeat"]), row])).values()];
  });
  return [...rows.filter((row) => !row.run.inputHash), ...currentTrials];
}

/** @param {string} name @param {EmbeddedRow[]} rows @returns {StatisticsRow} */
function summarizeRuns(name, rows) {
  const scores = Map.groupBy(selectScoredRows(rows).flatMap((row) => row.scores).filter(([, value]) => typeof value !== "string"), ([key]) => key);
  return {
    name,
    calls: sumKnown(rows.map(({ run }) => run.callRecords.length)) ?? 0,
    ...computePercentiles(rows.map((row) => row.seconds)),
    ...splitCost(sumKnown(rows.map((row) => row.cost ?? row.costLowerBound)), rows.some(({ run }) => run.unpriced)),
    runs: rows.length,
    errors: rows.filter((row) => row.status === "error").length,
    failures: sumKnown(rows.map((row) => row.failures)) ?? 0,
    tokens: [0, 1].map((index) => sumKnown(rows.map((row) => row.tokens[index]))),
    scores: [...scores].map(([key, entries]) => [key, Number((entries.reduce((sum, [, value]) => sum + Number(value), 0) / entries.length).toFixed(6)), entries.length]),
  };
}

/** @param {number} start @param {EmbeddedRow[]} rows */
function summarizeBucket(start, rows) {
  const { errors, tokens, cost, costLowerBound } = summarizeRuns("", rows);
  return { start, runs: rows.length, errors: errors ?? 0, tokens: total(tokens) ?? 0, cost: cost ?? costLowerBound ?? 0 };
}

/** @param {EmbeddedRow[]} rows @param {string} grouping */
function computeGroups(rows, grouping) {
  if (grouping.startsWith("tag:")) {
    const rowsByValue = Map.groupBy(rows, (row) => row.tags.find(([key]) => `tag:${key}` === grouping)?.[1] ?? "(none)");
    return [...rowsByValue].map(([name, members]) => summarizeRuns(name, members));
  }
  const calls = rows.flatMap(({ run }) => run.callRecords).filter(([type]) => type === grouping);
  return [...Map.groupBy(calls, ([, name]) => name)].map(([name, members]) => summarizeCalls(name, members));
}

/** @param {EmbeddedRow[]} rows @param {string} grouping @returns {Statistics} */
export function computeStatistics(rows, grouping) {
  const timedRows = rows.filter((row) => row.start !== null), starts = timedRows.map((row) => Number(row.start)).sort((a, b) => a - b);
  const rangeSeconds = (Number(starts.at(-1)) - starts[0]) / 1e6 || 0;
  const bucketSeconds = BUCKET_SECONDS.find((seconds) => rangeSeconds / seconds < MAX_BUCKET_COUNT) ?? Math.max(...BUCKET_SECONDS);
  const buckets = Map.groupBy(timedRows, (row) => Number(row.start) - Number(row.start) % (bucketSeconds * 1e6));
  return {
    totals: summarizeRuns("total", rows),
    groups: computeGroups(rows, grouping).sort((a, b) => b.calls - a.calls || (a.name < b.name ? -1 : 1)),
    buckets: [...buckets].map(([start, members]) => summarizeBucket(start, members)).sort((a, b) => a.start - b.start),
    bucketSeconds,
  };
}
