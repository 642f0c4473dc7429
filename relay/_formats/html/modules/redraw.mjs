// Redraws panes with new data, and keeps the reader's folds, scroll position, selection and focus.

/** @typedef {HTMLElement & { source?: string, getRange?: () => [number, number], showRange?: (from: number, to: number) => void, fill?: () => void }} StatefulElement */

/** Returns the key that identifies a stateful element across redraws, or null. @param {StatefulElement} element */
function getStateKey(element) {
  if (element.source !== undefined) return `payload ${element.source}`;
  if (element.showRange) return "list";
  if (element.dataset.address) return `card ${element.dataset.address}`;
  return element.localName === "details" ? `fold ${element.className} ${element.firstChild?.firstChild?.textContent?.replace(/[\d,]+/g, "")}` : null;
}

/** Returns the outermost stateful descendants of `parent`, by key. @param {Element} parent @param {Map<string, StatefulElement[]>} elements */
function indexStatefulElements(parent, elements = new Map()) {
  for (const child of parent.children) {
    if (!(child instanceof HTMLElement)) continue;
    const key = getStateKey(child);
    if (key === null) indexStatefulElements(child, elements);
    else elements.set(key, [...elements.get(key) ?? [], child]);
  }
  return elements;
}

/** @param {Map<string, StatefulElement[]>} oldElements @param {Element} newParent */
function transferState(oldElements, newParent) {
  for (const [key, elements] of indexStatefulElements(newParent)) {
    for (const element of elements) {
      const oldElement = oldElements.get(key)?.shift();
      if (!oldElement) break;
      if (element.source !== undefined) {
        element.replaceWith(oldElement);
        continue;
      }
      if (oldElement.getRange) element.showRange?.(...oldElement.getRange());
      if (element.toggleAttribute("open", oldElement.hasAttribute("open"))) element.fill?.();
      transferState(indexStatefulElements(oldElement), element);
    }
  }
}

/** Returns a function that finds `node`, or the node that has replaced it. @param {Node | null} node */
function trackNode(node) {
  const indexes = /** @type {number[]} */ ([]);
  for (let child = node; child?.parentNode; child = child.parentNode) indexes.unshift([...child.parentNode.childNodes].indexOf(/** @type {ChildNode} */ (child)));
  return () => node?.isConnected ? node : indexes.reduce((parent, index) => parent?.childNodes[index], /** @type {Node | undefined} */ (node ? document : undefined));
}

/** @param {HTMLElement} pane */
function capturePane(pane) {
  const elements = indexStatefulElements(pane), paneTop = pane.getBoundingClientRect().top, { scrollTop } = pane;
  const payloads = [...pane.querySelectorAll(".payload")];
  // Payloads survive a redraw, so the first visible one anchors the position if content above it grows.
  const anchor = scrollTop ? payloads.find((payload) => payload.getBoundingClientRect().bottom > paneTop) : undefined;
  const anchorOffset = (anchor?.getBoundingClientRect().top ?? 0) - paneTop;
  const scrolledElements = [...pane.querySelectorAll(".payload, .payload :is(div, pre, table)")]
    .map((element) => ({ element, left: element.scrollLeft, top: element.scrollTop })).filter(({ left, top }) => left || top);
  return () => {
    transferState(elements, pane);
    for (const { element, left, top } of scrolledElements) element.scrollTo(left, top);
    pane.scrollTop = scrollTop;
    if (anchor?.isConnected) pane.scrollTop += anchor.getBoundingClientRect().top - pane.getBoundingClientRect().top - anchorOffset;
  };
}

/** Calls `draw`, which must replace the contents of `panes`. @param {HTMLElement[]} panes @param {() => void} draw */
export function redrawPreservingState(panes, draw) {
  const selection = getSelection(), { anchorOffset = 0, focusOffset = 0 } = selection ?? {};
  const hasSelection = selection && !selection.isCollapsed && panes.some((pane) => pane.contains(selection.anchorNode));
  const [findAnchor, findFocus, findActive] = [selection?.anchorNode ?? null, selection?.focusNode ?? null, document.activeElement].map(trackNode);
  const restorers = panes.map(capturePane);
  draw();
  for (const restore of restorers) restore();
  const anchor = findAnchor(), focus = findFocus(), active = findActive();
  if (active instanceof HTMLElement && active !== document.activeElement) active.focus({ preventScroll: true });
  if (hasSelection && anchor && focus) {
    /** @param {Node} node @param {number} offset */
    const clampOffset = (node, offset) => Math.min(offset, node instanceof Text ? node.length : node.childNodes.length);
    selection.setBaseAndExtent(anchor, clampOffset(anchor, anchorOffset), focus, clampOffset(focus, focusOffset));
  }
}
