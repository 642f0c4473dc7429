// Filters and sorts the embedded runs. It mirrors query.py and filtering.py, which the server uses,
// and one table of queries tests both.

const STATUSES = ["completed", "error", "cancelled", "paused", "incomplete", "running"];
const NUMERIC_FIELDS = ["start", "seconds", "cost", "tokens", "failures"];
const FIELDS = [...NUMERIC_FIELDS, "id", "name", "status", "session_id"];
// A comparison, a phrase or a word. Between quotes, nothing is an operator.
const TERM = /("[^"]*"|[^\s"<>=!]+)\s*([<>=!]=|[<>=])\s*("[^"]*"?|'[^']*'|[^\s<>=]\S*)|"([^"]*)"?|\S+/g;
const NUMBER = /^\$?([-+]?(?:\d{1,3}(?:,\d{3})+|[\d_]*)\.?\d*(?:e[-+]?\d+)?)(.*)$/;
const NUMBER_SUFFIXES = new Map(Object.entries({ "": 1, k: 1e3, "%": 0.01, ms: 1e-3, s: 1, min: 60, h: 3600 }));
const ISO_TIME = /^(\d{4}-\d\d-\d\d)(?:[T ](\d\d(?::\d\d){0,2}(?:\.\d+)?)(Z|[-+]\d\d:?\d\d)?)?$/;
/** @type {Record<string, number>} */
const SECONDS_PER_UNIT = { s: 1, m: 60, h: 3600, d: 86_400, w: 604_800 };
/** @type {Record<string, <T extends string | number>(left: T, right: T) => boolean>} */
const OPERATORS = {
  "=": (left, right) => left === right, "!=": (left, right) => left !== right,
  ">": (left, right) => left > right, ">=": (left, right) => left >= right,
  "<": (left, right) => left < right, "<=": (left, right) => left <= right,
};

/** @typedef {{ text: string, isJson: boolean }} Value */
/** @typedef {(row: RunRow) => boolean} Predicate */

/** @param {string} text */
function parseNumber(text) {
  const lowercase = text.toLowerCase(), [, digits = "", suffix = ""] = NUMBER.exec(lowercase) ?? [];
  const value = Number(digits.replace(/[,_]/g, "") || NaN) * (NUMBER_SUFFIXES.get(suffix) ?? NaN);
  if (!Number.isNaN(value)) return value;
  return lowercase === "true" ? 1 : lowercase === "false" ? 0 : null;
}

/** Returns microseconds since the epoch. A time without an offset is in UTC. @param {string} text */
function parseTime(text) {
  const age = /^(\d+(?:\.\d+)?)([smhdw])$/.exec(text);
  if (age) return Math.round(Math.max(Date.now() * 1e3 - Number(age[1]) * SECONDS_PER_UNIT[age[2]] * 1e6, 0));
  const [, day, time = "00", offset = "Z"] = ISO_TIME.exec(text) ?? [];
  const millis = Date.parse(`${day}T${time.length === 2 ? `${time}:00` : time}${offset}`);
  if (Number.isNaN(millis)) throw new Error(`expected an ISO 8601 time or an age such as 2h, not '${text}'`);
  return millis * 1e3;
}

/** @param {string} text */
function findStatus(text) {
  const status = text.toLowerCase().replace(/^failed$/, "error").replace(/^canceled$/, "cancelled");
  return STATUSES.includes(status) ? status : null;
}

/** @param {RunRow} row @param {string} name @returns {Score | null} */
function getField(row, name) {
  switch (name) {
    case "cost": return row.cost ?? row.costLowerBound;
    case "tokens": return total(row.tokens);
    case "session_id": return row.sessionId;
    default: return FIELDS.includes(name) ? row[/** @type {"name"} */ (name)] : null;
  }
}

/** @param {RunRow} row @param {string} name */
export const getScore = (row, name) => row.scores.find(([key]) => key === name)?.[1];

/** @param {unknown} value @returns {Value} */
const toValue = (value) => typeof value === "string" ? { text: value, isJson: false } : { text: JSON.stringify(value), isJson: true };

/** Returns the score `name`, or else each item of that tag, or else that field. @param {RunRow} row @param {string} name */
function getValues(row, name) {
  const score = getScore(row, name), [, text, isJson = false] = row.tags.find(([key]) => key === name) ?? [];
  if (score === undefined && text !== undefined && !(isJson && text === "null")) {
    return isJson && text.startsWith("[") ? /** @type {unknown[]} */ (JSON.parse(text)).map(toValue) : [{ text, isJson }];
  }
  const value = score ?? getField(row, name);
  return value === null ? null : [toValue(value)];
}

/** @param {Value} value @param {string} operator @param {string} operand */
function compareValue({ text, isJson }, operator, operand) {
  const compare = OPERATORS[operator], isEquality = operator === "=" || operator === "!=";
  // As numbers, the versions "1.10" and "1.1" would be equal, and so would long ids.
  if (isEquality && (!isJson || (/^-?\d+$/.test(text) && /^\d+$/.test(operand)))) return compare(text, operand);
  const left = parseNumber(text), right = parseNumber(operand);
  if (left !== null && right !== null) return compare(left, right);
  return (isEquality || (!isJson && right === null)) && compare(text, operand);
}

/** @param {string[]} term @param {string[]} knownNames @param {string[]} numericNames @returns {Predicate} */
function parseComparison([, quotedName, symbol, quotedOperand], knownNames, numericNames) {
  const operator = symbol === "==" ? "=" : symbol;
  let name = quotedName.replaceAll('"', ""), operand = quotedOperand.replace(/^(["'])(.*?)\1?$/s, "$2");
  if (numericNames.includes(name) && parseNumber(operand) === null) throw new Error(`${name} requires true, false or a number, not '${operand}'`);
  if (!knownNames.includes(name)) {
    if (!FIELDS.includes(name.toLowerCase())) throw new Error(`'${name}' is not a tag, a score, or one of ${FIELDS.join(", ")}`);
    name = name.toLowerCase();
    if (name === "start") {
      operand = String(parseTime(operand));
    } else if (NUMERIC_FIELDS.includes(name) && parseNumber(operand) === null) {
      throw new Error(`${name} requires a number, not '${operand}'`);
    } else if (name === "status") {
      const status = findStatus(operand);
      if (operator !== "=" && operator !== "!=") throw new Error(`status requires = or !=, not ${operator}`);
      if (!status) throw new Error(`expected a status (${STATUSES.join(", ")}), not '${operand}'`);
      operand = status;
    }
  }
  return (row) => getValues(row, name)?.[operator === "!=" ? "every" : "some"]((value) => compareValue(value, operator, operand)) ?? false;
}

/**
 * Returns the predicates and the text queries in `text`. Throws an error that names the invalid term.
 * @param {string} text @param {string[]} knownNames The tag keys and the score names that exist.
 * @param {string[]} numericNames Those that have only numbers and booleans as values.
 */
export function parseFilter(text, knownNames, numericNames) {
  const predicates = /** @type {Predicate[]} */ ([]), queries = /** @type {string[]} */ ([]);
  let requiredStatus = "";
  for (const term of text.replace(/[“”]/g, '"').matchAll(TERM)) {
    const [word, , operator, , phrase] = term, status = findStatus(word);
    try {
      if (operator) {
        predicates.push(parseComparison(term, knownNames, numericNames));
      } else if (phrase === undefined && /[<>=]/.test(word)) {
        throw new Error("expected NAME=VALUE or NAME>NUMBER; quote it to search for text");
      } else if (status) {
        if (requiredStatus && requiredStatus !== status) throw new Error(`the filter already requires the status ${requiredStatus}`);
        requiredStatus = status;
        predicates.push((row) => row.status === status);
      } else if (phrase !== "") {
        queries.push(phrase ?? word);
      }
    } catch (error) {
      throw new Error(`invalid filter term '${word}': ${/** @type {Error} */ (error).message}`, { cause: error });
    }
  }
  return { predicates, queries };
}

/** Keeps as many characters as the store's index does. @param {string} text */
const truncateSortText = (text) => Array.from(text).slice(0, 120).join("");

/** @param {RunRow} row @param {string} kind @param {string} name */
function getSortValue(row, kind, name) {
  switch (kind) {
    case "score": return getScore(row, name);
    case "question": return truncateSortText(row.question);
    case "tags": return truncateSortText(row.tags.map(([key, text]) => `${key}=${text}`).join(" ")) || null;
    default: return getField(row, kind);
  }
}

/**
 * Returns `rows` in the order `KEY:asc` or `KEY:desc`. Rows without a value come last.
 * @template {RunRow} Row @param {Row[]} rows @param {string} sort
 */
export function sortRows(rows, sort) {
  const [, kind, name, direction] = /^(\w+)(?::(.+))?:(asc|desc)$/s.exec(sort) ?? [], sign = direction === "desc" ? -1 : 1;
  if (!kind) return rows;
  const entries = rows.map((row) => {
    const value = getSortValue(row, kind, name);
    if (value === null || value === undefined) return { row, rank: 2, key: 0 };
    return typeof value === "string" ? { row, rank: 1, key: value.toLowerCase() } : { row, rank: 0, key: Number(value) };
  });
  return entries
    .sort((a, b) => a.rank - b.rank || sign * (Number(a.key > b.key) - Number(a.key < b.key)) || (a.row.start ?? Infinity) - (b.row.start ?? Infinity) || 0)
    .map(({ row }) => row);
}
