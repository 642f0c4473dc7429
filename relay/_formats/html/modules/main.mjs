// The entry module. It runs after the classic scripts, whose declarations are in the .d.ts files.

import { appendChunkedText } from "./chunked_text.mjs";
import { refreshExperiments } from "./experiments.mjs";
import { createThumbnail } from "./images.mjs";
import { drawMarkdown, hasAlignedColumns } from "./markdown.mjs";
import { applyUrl, formatFragment, go, listPanes, refreshRun, showView, writeUrl } from "./navigation.mjs";
import { refreshStatistics } from "./overview.mjs";
import { countVisibleRows, moveRunSelection, refreshRows } from "./run_list.mjs";
import "./run_views.mjs";
import { goToFailure, goToMatch, listMatches, markMatchAcrossNodes, matchesQuery } from "./search.mjs";
import { reportError, server, showError } from "./source.mjs";

// The module exports that the classic scripts call. They cannot do so from top-level code.
Object.assign(globalThis, {
  appendChunkedText, createThumbnail, drawMarkdown, hasAlignedColumns,
  addressOf: formatFragment, matches: matchesQuery, countVisibleRows, go, goToFailure, goToMatch,
  listMatches, listPanes, markMatchAcrossNodes, moveRunSelection, showView, writeUrl,
});

const defaultView = embeddedBundle.comparisons.length ? "compare" : embeddedBundle.runs.length === 1 ? "conversation" : "runs";
for (const tab of $("tabs").querySelectorAll("button")) tab.addEventListener("click", () => showView(tab.dataset.view ?? ""));
bindKeys();
addEventListener("popstate", () => applyUrl(defaultView));
await applyUrl(defaultView);
await refreshRows();
document.body.dataset.ready = "true";

$("live").hidden = !server;
$("download").addEventListener("click", () => server?.downloadRun(state.place?.run.id ?? "").catch(reportError));
void server?.watchStore(async (hasStoreChanged) => {
  if (hasStoreChanged) void refreshStatistics();
  await Promise.all([hasStoreChanged && refreshRows(), hasStoreChanged && refreshExperiments(), refreshRun()]);
}, (error) => {
  showError("connection-error", error);
  Object.assign($("live"), { className: error ? "badge error" : "badge running", textContent: error ? "disconnected" : "live" });
});
