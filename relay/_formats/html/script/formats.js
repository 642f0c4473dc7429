// Numbers, times and outcomes as text. What is unknown is never shown as zero.

const UNKNOWN = "unknown";

function duration(micros) {
  const seconds = micros / 1e6;
  if (micros < 1000) return `${Math.round(micros)} µs`;
  if (seconds < 1) return `${+(seconds * 1e3).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
  if (seconds < 60) return `${+seconds.toFixed(seconds < 10 ? 2 : 1)} s`;
  const whole = Math.round(seconds), minutes = Math.floor(whole / 60);
  const text = minutes < 60 ? `${minutes} min ${whole % 60} s` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
  return text.replace(/ 0 \w+$/, "");
}

const wholeNumbers = new Intl.NumberFormat("en");
const shortNumbers = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const dates = new Intl.DateTimeFormat("sv", {
  year: "numeric", month: "2-digit", day: "2-digit", hour: "2-digit", minute: "2-digit", second: "2-digit", timeZoneName: "short",
});

const number = (value) => value == null ? UNKNOWN : wholeNumbers.format(value);
const compact = (value) => value == null ? UNKNOWN : shortNumbers.format(value);
const plural = (count, word) => `${number(count)} ${word}${count === 1 ? "" : "s"}`;
const date = (micros) => micros == null ? UNKNOWN : dates.format(micros / 1e3);
const joined = (...parts) => parts.filter(Boolean).join(" · ");
const tokens = (counts) => counts && `${compact(counts[0])} → ${compact(counts[1])} tokens`;
const runTime = (run) => run.seconds == null ? UNKNOWN : duration(run.seconds * 1e6);

/** Short, but never rounded to a whole number, which would read as a perfect score or a count. */
function scoreText(value) {
  const short = typeof value === "number" && +value.toPrecision(4);
  return String(short && !Number.isInteger(short) ? short : value);
}

/** The number of decimals to show, which gives at least two significant digits. */
const countDecimals = (dollars) => dollars >= 1 ? 2 : dollars > 0 ? Math.min(Math.max(4, 1 - Math.floor(Math.log10(dollars))), 20) : 4;

function formatCost({ cost, costLowerBound }) {
  if (cost != null) return `$${cost.toFixed(countDecimals(cost))}`;
  if (costLowerBound == null) return UNKNOWN;
  // A lower bound is rounded down, so that it stays one.
  const scale = 10 ** countDecimals(costLowerBound);
  return `≥ ${formatCost({ cost: Math.floor(costLowerBound * scale + 1e-6) / scale })}`;
}

/** The model calls, tokens and cost of a scope or a conversation, with all that is inside it. */
function formatTotals(totals) {
  if (!totals) return "";
  const hasTokens = totals.tokens.some((count) => count != null);
  return joined(plural(totals.modelCalls, "model call"), hasTokens && (totals.uncounted ? "≥ " : "") + tokens(totals.tokens),
    (totals.cost ?? totals.costLowerBound) != null && formatCost(totals));
}

function took(span) {
  if (span.isOpen) return span.status === "running" ? "not ended yet" : "never ended";
  return span.micros == null ? UNKNOWN : duration(span.micros);
}

function badge(label, style = label) {
  return el("span", `badge ${style}`, label);
}

/** All that is out of the ordinary about a span. */
function badgesOf(span) {
  if (!span) return [];
  const how = textOf(span.intercepted);
  return [
    span.status !== "completed" && how !== "blocked" && badge(span.status),
    span.earlyStop && badge(span.earlyStop),
    how && badge(how, how === "blocked" ? "blocked" : "answered"),
    ...(span.scores ?? []).map(([name, value]) => badge(`${name} ${scoreText(value)}`, "score")),
  ].filter(Boolean);
}
