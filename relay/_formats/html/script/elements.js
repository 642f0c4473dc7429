// Making elements. Payloads are untrusted, and reach the page only as text nodes made here.

const $ = (id) => document.getElementById(id);

// ANSI escape sequences (CSI, OSC and two-character ones), and control characters with no glyph.
const CONTROLS = /(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]?|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[ -/]*[0-~]|[\0-\x08\x0b\x0c\x0e-\x1f\x7f]/g;
const escapeControl = (character) => `\\x${character.charCodeAt(0).toString(16).padStart(2, "0")}`;
/** Removes escape sequences, and spells out any other control character. */
const removeControls = (text) => text.replace(CONTROLS, (match) => match.length > 1 ? "" : escapeControl(match));
const escapeControls = (text) => text.replace(CONTROLS, (match) => match.replace(/[^ -~]/g, (character) => character > "\x9f" ? character : escapeControl(character)));

/** Children that are false, null or empty are left out. */
function el(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter(Boolean).map((child) => typeof child === "string" ? removeControls(child) : child));
  return node;
}

function button(className, label, onclick) {
  return Object.assign(el("button", className, label), { onclick });
}

/** A fold whose contents are made when it is first opened. */
function fold(className, title, contents, isOpen = false) {
  const node = el("details", className, el("summary", "", ...[title].flat()));
  node.fill = () => {
    if (node.children.length === 1) node.append(...contents().filter(Boolean));
    return node.lastChild;
  };
  node.ontoggle = node.fill;
  node.open = isOpen;
  if (isOpen) node.fill();
  return node;
}

/** Draws only some of `items`, and more as the reader nears the end of those in `scroller`. */
function paged(items, draw, scroller, start = 0) {
  const PAGE = 24, list = el("div");
  const earlier = button("more", "Show earlier", () => {
    const end = from;
    from = Math.max(from - PAGE, 0);
    list.prepend(...items.slice(from, end).map(draw));
    update();
  });
  const later = button("more", "Show more", () => {
    list.append(...items.slice(to, to += PAGE).map(draw));
    update();
  });
  const nearEnd = new IntersectionObserver(
    (seen) => seen.at(-1).isIntersecting && later.onclick(), { root: scroller, rootMargin: "600px" });
  let from, to;
  function update() {
    const focused = document.activeElement;
    earlier.hidden = from === 0;
    later.hidden = to >= items.length;
    if ((focused === earlier || focused === later) && focused.hidden) scroller.focus({ preventScroll: true });
    // Observing anew reports a button that the added items have not pushed out of view.
    nearEnd.disconnect();
    if (!later.hidden) nearEnd.observe(later);
  }
  function openAt(index) {
    from = to = Math.max(index - PAGE / 4, 0);
    list.replaceChildren();
    later.onclick();
  }
  openAt(start);
  const node = el("div", "", earlier, list, later);
  node.getRange = () => [from, to];
  node.showRange = (first, end) => {
    if (first === from && end === to) return;
    list.replaceChildren(...items.slice(from = first, to = end).map(draw));
    update();
  };
  node.nodeAt = (index) => {
    if (index < from || index >= to) openAt(index);
    return list.children[index - from];
  };
  return node;
}

/** Unlike `scrollIntoView`, this leaves a notebook around the page where it is. */
function scrollWithin(pane, node) {
  const outer = pane.getBoundingClientRect(), inner = node.getBoundingClientRect();
  if (inner.top >= outer.top && inner.bottom <= outer.bottom) return;
  pane.scrollTop += inner.top - outer.top - Math.max((outer.height - inner.height) / 2, 8);
}

/** This works in a notebook's frame too, where `navigator.clipboard` is refused. */
function copy(text) {
  document.addEventListener("copy", (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  }, { once: true });
  document.execCommand("copy");
}
