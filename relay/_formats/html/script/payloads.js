// Shows a payload: laid out and folded, or exactly as it was recorded.

const LINE_WIDTH = 110;
const PIECES_BEFORE_A_MATCH = 5000;
// What is beyond either limit is drawn in chunks.
const MAX_STYLED_LINES = 500, MAX_STYLED_CHARACTERS = 50_000;

function highlighted(node, text) {
  text = removeControls(text);
  const pattern = state.query && new RegExp(`(${state.query.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&")})`, "i");
  (pattern ? text.split(pattern) : [text]).forEach((piece, index) => node.append(index % 2 ? el("mark", "", piece) : piece));
  return node;
}

function piecesOf(source, { isJsonValue, isProse }) {
  const image = imageIn(source);
  if (image) return [{ image }];
  if (!isJsonValue && !isProse && /^(-?\d+(\.\d+)?|true|false|null)$/.test(source)) return [{ text: `"${source}"` }];
  // Text that happens to be JSON is left as it is, unless it could not be read that way.
  const isDense = source.includes("\\") || (source.length > LINE_WIDTH && !source.trim().includes("\n"));
  if (isJsonValue || (isDense && isJson(source))) return outline(source);
  return [{ text: source, style: isProse && !isJson(source) && !hasAlignedColumns(source) && "words" }];
}

function pieceNode({ text, image, style }) {
  if (image) return createThumbnail(image);
  const node = highlighted(el(style === "words" ? "div" : "span", style), text);
  if (style === "words") node.dir = "auto";
  return node;
}

/** The index in `text` that is `lineCount` lines after `end`, and the lines left if it is shorter. */
function measureLines(text, end, lineCount) {
  if (lineCount === Infinity) end = text.length;
  while (end < text.length && lineCount > 0) {
    const line = text.slice(end, end + LINE_WIDTH), step = line.indexOf("\n") + 1;
    lineCount -= step ? 1 : line.length / LINE_WIDTH;
    end += step || line.length;
  }
  return { end, remainingLineCount: lineCount };
}

/** Draws about `lines` lines, and as many more as it takes to show a match. True if that was all. */
function drawPieces(body, pieces, lines, hasMatch) {
  let lineCount = 0, characterCount = 0, unstyledText = "", isCut = false;
  body.replaceChildren();
  for (const piece of pieces) {
    let text = removeControls(piece.text ?? ""), end;
    const found = hasMatch ? text.toLowerCase().indexOf(state.query) : -1;
    ({ end, remainingLineCount: lines } = measureLines(text, found >= 0 ? found + state.query.length : hasMatch ? text.length : 0, lines));
    hasMatch &&= found < 0;
    isCut = text.length - end > 40 || (end < text.length && lines < -2);
    if (!isCut && end < text.length) lines -= 1;
    if (isCut) text = text.slice(0, end);
    characterCount += text.length;
    // A chunk is a block, so the first one should start a line.
    const isInLine = !unstyledText && text[0] !== "\n" && text.length < LINE_WIDTH;
    if (piece.image || isInLine || (++lineCount <= MAX_STYLED_LINES && characterCount <= MAX_STYLED_CHARACTERS)) {
      appendChunkedText(body, unstyledText);
      unstyledText = "";
      body.append(pieceNode({ ...piece, text }));
    } else {
      unstyledText += text;
    }
    if (isCut) break;
  }
  appendChunkedText(body, body.firstChild ? unstyledText.replace(/^\n/, "") : unstyledText);
  return !isCut;
}

/** Whether the match is in syntax that the layout leaves out, or too far down to lay out quickly. */
function isMatchBetterRaw(source, options) {
  if (!state.query || !source.toLowerCase().includes(state.query)) return false;
  let count = 0;
  for (const { text, image } of piecesOf(source, options)) {
    // A few letters are found in any picture's base64, which is no reason to show that instead.
    if (image || removeControls(text).toLowerCase().includes(state.query)) return false;
    if (++count > PIECES_BEFORE_A_MATCH) break;
  }
  return true;
}

/** `options` has the `lines` to show at first, whether `source` `isJsonValue` or `isProse`, and its Markdown's `treeId`. */
function textBlock(source, className, options) {
  const body = el("div", "text"), treeJson = textOf(options.treeId);
  let isExpanded = false;
  const more = button("more toggle", "", () => {
    draw(isExpanded = !isExpanded);
    if (!isExpanded) scrollWithin(node.closest(".pane"), more);
  });
  const raw = button("", "Raw", () => draw(raw.ariaPressed = String(raw.ariaPressed !== "true")));
  const node = el("div", `payload ${className}`, el("div", "tools", raw, button("", "Copy", () => copy(source))), body, more);
  function draw() {
    const isRaw = raw.ariaPressed === "true", lines = isExpanded ? Infinity : options.lines ?? 8, hasMatch = matches(source);
    body.classList.toggle("raw", isRaw);
    const isComplete = options.treeId && !isRaw
      ? drawMarkdown(body, JSON.parse(treeJson), hasMatch ? Infinity : lines)
      : drawPieces(body, isRaw ? [{ text: escapeControls(source) }] : piecesOf(source, options), lines, hasMatch);
    if (hasMatch && !body.querySelector("mark")) markMatchAcrossNodes(body);
    more.hidden = isComplete && !isExpanded;
    more.ariaExpanded = String(isExpanded);
    more.textContent = isExpanded ? "Show less" : `Show all ${number(source.length)} characters`;
  }
  raw.ariaPressed = String(isMatchBetterRaw(source, options));
  draw();
  // The match may be in Markdown's syntax.
  if (options.treeId && matches(source) && !body.querySelector("mark")) raw.click();
  return Object.assign(node, { source });
}

/** `options.markdown` is a step's list of [the id of a text, the id of its tree]. */
function payload(id, className = "", options = {}) {
  const treeId = options.markdown?.find(([textId]) => textId === id)?.[1];
  return textOf(id) ? textBlock(textOf(id), className, { ...options, treeId, isJsonValue: id < 0 }) : unknown("Empty text");
}

const unknown = (words) => el("div", "payload quiet", words);

/** A message's content: a payload, or a list of payloads and attachments. */
function contentNodes(content, className = "", options = {}) {
  return [content].flat().map((part) => {
    if (typeof part === "number") return payload(part, className, options);
    if (part.image) return el("div", "payload", pieceNode({ image: imageIn(textOf(part.image)) || "data:," }));
    // The page makes no request, so what is elsewhere is a link.
    const isLink = /^https?:\/\//i.test(part.url);
    const link = isLink && Object.assign(el("a", "", part.url), { href: part.url, target: "_blank", rel: "noreferrer" });
    return el("div", "payload quiet", `[${part.type}] `, link || part.url);
  });
}
