// Selects the page's data source, and reports its errors.

import { EmbeddedSource } from "./embedded_source.mjs";
import { ServerSource } from "./server_source.mjs";

/** Null in a self-contained page, which cannot score, download or follow runs. */
export const server = embeddedBundle.isServed ? new ServerSource() : null;
/** @type {DataSource} */
export const source = server ?? new EmbeddedSource();

/** Shows the message of `error` in the element `id`, or hides it. @param {string} id @param {unknown} error */
export function showError(id, error) {
  const message = error instanceof Error ? error.message : "";
  if ($(id).textContent !== message) $(id).textContent = message;
  $(id).hidden = !message;
}

/** @param {unknown} error */
export const reportError = (error) => showError("action-error", error);

/** Returns a function that starts a task, and returns whether that task is still the latest. */
export function createTaskSequence() {
  let latestId = 0;
  return () => {
    const id = ++latestId;
    return () => id === latestId;
  };
}
