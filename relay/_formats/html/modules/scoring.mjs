// The form that adds a score or a comment to the selected run or step.

import { navigationEvents, refreshRun } from "./navigation.mjs";
import { server } from "./source.mjs";

/** The names of the scores that only carry a comment. They are numbered, since the last score of a name wins. */
export const COMMENT_NAME = /^comment(?: \d+)?$/;

const form = /** @type {HTMLFormElement} */ ($("score-form"));
const inputs = ["name", "value", "comment"].map((name) => /** @type {HTMLInputElement} */ ($(`score-${name}`)));
/** The unsaved values of the inputs, by the id of the scored span. @type {Map<string, string[]>} */
const drafts = new Map();
let targetId = "";

/** Only a scope can be scored, so the score of a message or a mark applies to the run. @param {RunPlace} place */
const getTarget = ({ run, span }) => span && span.index > 0 && span.kind !== "mark" ? { id: span.uuid, name: span.name, scores: span.scores ?? [] } : { id: run.id, name: "this run", scores: run.scores };

/** @param {string} text @returns {Score} */
function parseValue(text) {
  if (/^(true|false)$/i.test(text)) return text.toLowerCase() === "true";
  return /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i.test(text) ? Number(text) : text;
}

function switchTarget() {
  const target = state.place && getTarget(state.place);
  if (!target || target.id === targetId) return;
  drafts.set(targetId, inputs.map((input) => input.value));
  targetId = target.id;
  inputs.forEach((input, index) => input.value = drafts.get(targetId)?.[index] ?? "");
  $("score-title").textContent = `Score or comment on ${target.name}`;
  $("score-status").textContent = "";
}

/** @param {RunPlace} place @returns {NewScore} */
function readScore(place) {
  const [name, value, comment] = inputs.map((input) => input.value.trim()), { id, scores } = getTarget(place);
  if (name && value) return { run: place.run.id, span: id, name, value: parseValue(value), comment };
  if (name || value || !comment) throw new Error("Enter a name and a value, or only a comment.");
  const count = scores.filter(([key]) => COMMENT_NAME.test(key)).length;
  return { run: place.run.id, span: id, name: count ? `comment ${count + 1}` : "comment", value: "note", comment };
}

async function submitScore() {
  if (!server || !state.place || form.ariaBusy) return;
  form.ariaBusy = "true";
  try {
    const score = readScore(state.place);
    await server.addScore(score);
    drafts.delete(score.span);
    if (targetId === score.span) form.reset();
    await refreshRun();
    $("score-status").textContent = "Saved";
  } catch (error) {
    $("score-status").textContent = /** @type {Error} */ (error).message;
  } finally {
    form.ariaBusy = null;
  }
}

form.hidden = !server;
form.addEventListener("submit", (event) => {
  event.preventDefault();
  void submitScore();
});
form.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
});
navigationEvents.addEventListener("navigate", switchTarget);
