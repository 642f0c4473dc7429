// Draws a large text in chunks, which the browser lays out only while they are near the viewport.

const CHUNK_CHARACTERS = 8000;
const MAX_HIGHLIGHTED_CHUNKS = 8;

/**
 * @param {string} text
 * @returns {Generator<string>} Chunks that end at a line break, or else a space, where possible.
 */
function* splitChunks(text) {
  for (let start = 0; start < text.length;) {
    let chunk = text.slice(start, start + CHUNK_CHARACTERS);
    if (start + chunk.length < text.length) {
      const end = chunk.lastIndexOf("\n") + 1 || chunk.lastIndexOf(" ") + 1;
      chunk = end ? chunk.slice(0, end) : chunk.replace(/[\ud800-\udbff]$/, "");
    }
    start += chunk.length;
    yield chunk;
  }
}

/**
 * Append `text` to `body` without syntax colours, which would need an element for each token.
 * @param {HTMLElement} body
 * @param {string} text
 */
export function appendChunkedText(body, text) {
  let highlightedCount = 0;
  for (const chunk of splitChunks(text)) {
    const node = body.appendChild(el("div", "chunk"));
    const lineCount = Math.max(chunk.split("\n").length - 1, chunk.length / 80);
    node.style.containIntrinsicBlockSize = `auto ${lineCount}lh`;
    if (highlightedCount < MAX_HIGHLIGHTED_CHUNKS) highlighted(node, chunk);
    else node.append(chunk);
    if (node.firstElementChild) highlightedCount++;
  }
}
