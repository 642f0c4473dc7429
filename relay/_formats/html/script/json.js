// Lays out JSON to be read. It goes by the source text, so every digit and key stays as recorded.

const ESCAPED_TEXT = /\\u[0-9a-f]{4}/i;
const IMAGE_STARTS = { png: /^iVBORw0KGgo/, jpeg: /^\/9j\//, gif: /^R0lGOD/, webp: /^UklGR.{7}RUJQ/ };
const DEEPEST_INDENT = 24;

function isJson(text) {
  if (!/^\s*[[{]/.test(text)) return false;
  try { return Boolean(JSON.parse(text)); } catch { return false; }
}

/** The `data:` URL of a picture, if that is all that `text` is. */
function imageIn(text) {
  const content = text.replace(/^data:image\/[\w.+*-]+;base64,/, "");
  const type = Object.keys(IMAGE_STARTS).find((it) => IMAGE_STARTS[it].test(content));
  const isImage = type && content.length > 32 && !/[^\w+/=\r\n]/.test(content);
  return isImage && `data:image/${type};base64,${content}`;
}

function* jsonTokens(json) {
  const next = /\s*(\{\s*\}|\[\s*\]|[{}[\],:"]|[^\s,\]}]+)/y, stop = /\\.|"/g;
  for (let found; found = next.exec(json);) {
    if (found[1] !== '"') {
      yield found[1];
      continue;
    }
    stop.lastIndex = next.lastIndex;
    while (stop.exec(json)[0] !== '"');
    yield json.slice(next.lastIndex - 1, next.lastIndex = stop.lastIndex);
  }
}

/** Pieces for `payload`: no braces or escapes, with strings in quotes or on lines of their own. */
function* outline(json, depth = 0) {
  const open = [];
  const newLine = (extra = 0) => `\n${"  ".repeat(Math.min(depth + open.length - 1 + extra, DEEPEST_INDENT))}`;
  let isKey = false, isAfterKey = false, isItem = false, needsLine = depth > 0;
  for (const token of jsonTokens(json)) {
    if (token === "}" || token === "]") {
      open.pop();
    } else if (token === ",") {
      isItem = needsLine = true;
    } else if (token !== ":") {
      if (isItem) {
        isKey = open.at(-1) === "{";
        yield { text: (needsLine ? newLine() : "") + (isKey ? "" : "- "), style: "key" };
        isItem = needsLine = false;
      }
      if (token === "{" || token === "[") {
        open.push(token);
        isItem = true;
        needsLine ||= isAfterKey;
      } else if (isKey) {
        yield { text: `${JSON.parse(token) || token}:`, style: "key" };
      } else {
        if (isAfterKey) yield { text: " " };
        yield* token[0] === '"' ? stringPieces(JSON.parse(token), newLine(1), depth + open.length) : [{ text: token }];
      }
      [isAfterKey, isKey] = [isKey, false];
    }
  }
}

function* stringPieces(text, newLine, depth) {
  const image = imageIn(text);
  if (image) {
    yield { image };
  } else if (ESCAPED_TEXT.test(text) && isJson(text)) {
    yield { text: "(JSON text)", style: "key" };
    yield* outline(text, depth || 1);
  } else if (text.includes("\n")) {
    yield { text: "|", style: "key" };
    yield { text: `\n${text}`.replaceAll("\n", newLine), style: "string" };
  } else {
    yield { text: `"${text}"`, style: "string" };
  }
}
