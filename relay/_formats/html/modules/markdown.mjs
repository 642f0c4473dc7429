// Draws the element trees of markdown.py. Text from a payload only ever becomes a text node.

/**
 * @typedef {{ href?: string, start?: number, style?: string }} Attributes
 * @typedef {[keyof HTMLElementTagNameMap, Attributes, ...unknown[]]} Tree
 */

const LINE_TAGS = /^(p|pre|tr|hr|h\d)$/;
// The other blocks must have no direction of their own, or `dir="auto"` would skip their text.
const DIRECTED_TAGS = /^(p|ul|ol|blockquote|table|h\d)$/;

/**
 * Draw about `lineCount` lines of `tree` in `body`. Return whether that was all of it.
 * @param {HTMLElement} body
 * @param {Tree} tree
 * @param {number} lineCount
 */
export function drawMarkdown(body, tree, lineCount) {
  let isComplete = true;

  /** @param {HTMLElement} parent @param {string} text */
  function appendText(parent, text) {
    const { end, remainingLineCount } = measureLines(text, 0, Math.max(lineCount, 1));
    lineCount = remainingLineCount;
    isComplete = end === text.length;
    if (parent.localName === "p" && hasAlignedColumns(text)) parent.className = "aligned";
    highlighted(parent, text.slice(0, end));
  }

  /** @param {HTMLElement} parent @param {Tree} element @param {boolean} isTopLevel */
  function appendElement(parent, [tag, { href, start, style }, ...children], isTopLevel) {
    const node = parent.appendChild(el(tag));
    if (isTopLevel && DIRECTED_TAGS.test(tag)) node.dir = "auto";
    if (href) Object.assign(node, { href, title: href, target: "_blank", rel: "noreferrer" });
    if (start !== undefined) node.setAttribute("start", String(start));
    if (style) node.style.textAlign = style.replace("text-align:", "");
    appendChildren(node, children, false);
    if (LINE_TAGS.test(tag)) lineCount -= 1;
  }

  /** @param {HTMLElement} parent @param {unknown[]} children @param {boolean} isTopLevel */
  function appendChildren(parent, children, isTopLevel) {
    for (const child of children) {
      isComplete &&= lineCount > 0;
      if (!isComplete) return;
      if (typeof child === "string") appendText(parent, removeControls(child));
      else appendElement(parent, /** @type {Tree} */ (child), isTopLevel);
    }
  }

  const root = el("div", "markdown");
  appendChildren(root, tree.slice(2), true);
  body.replaceChildren(root);
  return isComplete;
}

/**
 * Whether `text` has lines that need a monospaced font to line up.
 * @param {string} text
 */
export function hasAlignedColumns(text) {
  return text.includes("\n") && /^( {4}|\t)|[^\s.!?] {2,}\S|[│┌└├─]|^ *[+|].*[+|] *$/m.test(text.slice(0, 10_000));
}
