"""Finds the credentials in text tables: CSV, TSV, SQL, Markdown, HTML and aligned columns."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from relay._redaction.edits import Edit
from relay._redaction.labels import LABEL, Label, NameClassifier, read_label
from relay._redaction.patterns import compile_lazily

_BAR = rb"\||\xe2\x94[\x82\x83\x86]|\xe2\x95\x91"  # With the vertical box-drawing characters.
#: Matches a label in any column but the last, which `labels.LINE_END_PREFILTER` matches.
CELL_PREFILTER = (
    rb"""(?i)%b(?:\\*["']|[*`]+)?"""
    rb"""(?: *(?:%b|\t|\\t|</t[hd]|\\u003c)| *[,;](?:\\*["'])?\w|  +\w)""" % (LABEL, _BAR)
)
#: Matches a right-aligned label, which pandas separates from the next header by only one space.
PADDED_CELL_PREFILTER = rb"(?i)  (?:password|secret|token|api_key|[a-z]{2,8}_password) \w"
#: Matches the rest of a line in which a single space follows a label or its delimiter. Prose has
#: such lines too, so only the row below identifies a header.
HEADER_PREFILTER = (
    rb"""(?i)%b(?:[,;]? [\w ,;./#%%()$-]*[\w)]|\\*" *[,;] [\w ,;"\\]*")(?:[\r\n]|\\+[rn])""" % LABEL
)
PREFILTERS = (
    CELL_PREFILTER,
    PADDED_CELL_PREFILTER,
    HEADER_PREFILTER,
    rb"(?i)insert into ",
    rb"FROM stdin;",
)

_LINE_NUMBER = rb" *\d+(?:\t|\xe2\x86\x92|[:|] ?)"
_match_line_number = compile_lazily(_LINE_NUMBER).match
_remove_line_number = compile_lazily(rb"\A" + _LINE_NUMBER).sub
_is_border = compile_lazily(rb"(?=.*(?:--|==|\xe2))(?:[\s|+:=-]|\xe2[\x94\x95].)++").fullmatch
_is_column_name = compile_lazily(
    rb"(?:[\w#\x80-\xff][\w #/.%?()\[\]$&*+:\x80-\xff-]{0,60})?"
).fullmatch
_match_cell_content = compile_lazily(rb"""\s*+(\*\*|["'`]|)(?P<content>.*?)\1\s*+\Z""").match
_MAX_CELL_BYTES = 4096
#: Each pattern matches a line's cells. The last two are for columns that are aligned with spaces.
_DIALECTS = (
    *(
        compile_lazily(
            rb'(?:^|(?<=%b))(?P<cell> ?"(?:[^"]|"")*+"|[^%b]*+)' % (delimiter, delimiter)
        )
        for delimiter in (b"\t", b",", b";")
    ),
    compile_lazily(rb"(?P<cell>(?:\\\||(?!%b).)++)(?:%b|$)|%b" % (_BAR, _BAR, _BAR)),
    compile_lazily(rb"(?P<cell>\S++(?: \S++)*+)"),
    compile_lazily(rb"(?P<cell>\S++)"),
)
_BARS, _ALIGNED, _WORDS = _DIALECTS[-3:]
# A row ends at the first newline that is not inside a quoted cell.
_match_row = compile_lazily(
    rb'(?:(?<=[,;\t\n])"(?:[^"]++|"")*+"(?![^,;\t\r\n])|[^"\n]++|")*+'
).match
# Source code has lists with a space after each comma, but they are indented or continued.
_is_list_in_code = compile_lazily(rb"[ \t].*[,;] .*|.*[,;]\s*").fullmatch
_search_spaced_delimiter = compile_lazily(rb"[,;] ").search
_match_reversed_header = compile_lazily(
    rb"""(?:[\r\n]|[rn]\\++)(?:"\\*+)?+(?P<header>"""
    rb"""(?:[\w ,;./#%-]++|\)[\w $%/-]++\( |"\\*+(?= ++[,;])|(?:(?<=[,;])|(?<=[,;] ))"\\*+"""
    rb""")*+)(?P<escape>(?<=n)\\)?"""
).match
_match_next_row = compile_lazily(rb"""(?:\n|\\++n)?+(?P<row>(?:[^\r\n\\]++|\\++[^rn])*+)""").match
_replace_unicode_escapes = compile_lazily(rb"\\\\*+u\w{4}").sub
_is_single_spaced = compile_lazily(rb"(?:%b)?(?=.*\S \S)[\w ./#%%()$-]+" % _LINE_NUMBER).fullmatch
_find_word_ends = compile_lazily(r"\S(?!\S)").finditer
_MAX_HEADER_BYTES = 500
_is_boxed_line = compile_lazily(rb" *(?:%b)" % _BAR).match
_find_html_rows = compile_lazily(rb"(?is)<tr\b(?:(?!</?tr\b).)*+").finditer
_HTML_CELL = compile_lazily(rb"(?i)<t[hd]\b[^<>]*+>(?:<\w++[^<>]*+>)*+(?P<cell>[^<]*+)")
# MySQL escapes a quote with a backslash. In standard SQL, a string may end with a backslash.
# An unterminated string or tuple matches too, since retrying after a failure is quadratic.
_SQL_STRING = rb"'(?:\\\\|\\'(?![,)])|[^'])*+(?:'|\Z)"
_SQL_TUPLE = rb"\((?:%b|[^'()]|\([^()]*+\))*+\)?" % _SQL_STRING
_find_sql_tuples = compile_lazily(_SQL_TUPLE).finditer
_find_sql_inserts = compile_lazily(
    rb"(?i)(?P<header>\([^()]*+\))\s*+values(?:[\s,]*+%b)++" % _SQL_TUPLE
).finditer
_find_sql_copies = compile_lazily(
    rb"(?P<statement>(?P<header>\([^()]*+\)) FROM stdin;\n)(?:(?!\\\.)[^\n]++\n?)*+"
).finditer
_find_lines = compile_lazily(rb".+").finditer
_SQL_CELL = compile_lazily(rb"[(,](?P<cell>(?:%b|[^'(),]|\([^()]*+\))*+)" % _SQL_STRING)


class _Cell(NamedTuple):
    start: int
    content: bytes


def has_no_matching_row(text: bytes, end: int) -> bool:
    """Whether the line that ends at `end` has other columns than the next. Both may be escaped."""
    line = _match_reversed_header(text[max(end - _MAX_HEADER_BYTES, 0) : end][::-1])
    header = line["header"][::-1][bool(line["escape"]) :] if line else b""
    if b" " not in header or not (next_line := _match_next_row(text, end, end + _MAX_HEADER_BYTES)):
        return True
    row = next_line["row"]
    if header.startswith(b"u2192"):  # The escaped arrow after a line number.
        header, row = header.removeprefix(b"u2192"), row.partition(b"u2192")[2]
    if delimiter_count := header.count(b", ") + header.count(b"; "):
        word_count = len(header.replace(b",", b" ").replace(b";", b" ").split())
        is_prose = word_count - 1 > 3 * delimiter_count
        return is_prose or row.count(b",") + row.count(b";") < delimiter_count
    return not _is_right_aligned(header, _replace_unicode_escapes(b"?", row))


def _is_right_aligned(header: bytes, row: bytes) -> bool:
    """Whether a cell of `row` ends below the end of each word of `header`, as in a data frame."""
    if len(row) < len(header):
        return False
    names = _remove_line_number(b"", header).decode(errors="replace")
    cells = _remove_line_number(b"", row).decode(errors="replace")
    # If `row` is the last line of a string, a quote follows it.
    if len(cells) < len(names) or cells[len(names) : len(names) + 1] not in "\r\"'\\":
        return False
    name_ends, cell_ends = (
        {word.end() for word in _find_word_ends(line, 0, len(names))} for line in (names, cells)
    )
    return len(name_ends) > 1 and name_ends <= cell_ends


def find_edits(text: bytes, hit_ends: list[int], classify: NameClassifier) -> Iterator[Edit]:
    """Yield an edit for each cell whose column or row is labeled with a credential name."""
    position = 0
    for end in hit_ends:
        if end > position:
            edits, position = _search_table(text, text.rfind(b"\n", 0, end - 1) + 1, classify)
            yield from edits
    for insert in _find_sql_inserts(text):
        header = _split_cells(text, _SQL_CELL, *insert.span("header"))
        columns = _find_columns(header, classify)
        for row in _find_sql_tuples(text, insert.end("header"), insert.end()):
            cells = _split_cells(text, _SQL_CELL, *row.span())
            edits = list(_redact_columns(cells, columns, is_certain=True))
            yield from (edit for edit in edits if text[edit.start - 1] in b"'\"")
    for copy in _find_sql_copies(text):
        columns = _find_columns(_split_cells(text, _SQL_CELL, *copy.span("header")), classify)
        for row in _find_lines(text, copy.end("statement"), copy.end()):
            cells = _split_cells(text, _DIALECTS[0], *row.span())
            yield from _redact_columns(cells, columns, is_certain=True)
    columns = {}
    for row in _find_html_rows(text):
        cells = _split_cells(text, _HTML_CELL, *row.span())
        if b"<td" not in row[0].lower():
            columns = _find_columns(cells, classify)
        else:
            yield from _redact_columns(cells, columns, is_certain=True)
            yield from _redact_labeled_row(cells, classify)


def _search_table(text: bytes, start: int, classify: NameClassifier) -> tuple[list[Edit], int]:
    """Return the edits to the table that has a label in the line at `start`, and its end offset."""
    end = text.find(b"\n", start) % (len(text) + 1)
    if text.find(b"\\n", start, end) >= 0:  # The lines are searched after they are unescaped.
        return [], end + 1
    has_number = bool(_match_line_number(text, start, end))
    first_row = text[end + 1 : end + _MAX_HEADER_BYTES].partition(b"\n")[0]
    header = text[start:end].rstrip(b"\r")
    is_frame = bool(_is_single_spaced(header)) and _is_right_aligned(header, first_row)
    for dialect in [_WORDS] if is_frame else _DIALECTS:
        cells = _split_line(text, dialect, start, end, has_number=has_number)
        is_boxed = dialect is _BARS and _is_boxed_line(text, start, end)
        is_split = len(cells) > 1 or is_boxed or dialect is _ALIGNED
        if dialect is _WORDS:
            is_split = is_frame or b"  " in text[start:end].strip()
        if is_split and any(read_label(cell.content, classify) for cell in cells):
            break
    else:
        return [], end + 1
    is_aligned = dialect in (_ALIGNED, _WORDS)
    is_row = not (has_number or is_frame) and _has_row_above(text, dialect, start, len(cells))
    edits = list(_redact_labeled_row(cells, classify)) if is_row or len(cells) <= 3 else []
    edits = [] if dialect is _WORDS else edits
    if edits or is_row or not (columns := _find_columns(cells, classify)):
        return edits, end + 1
    is_certain = not (is_aligned or _is_list_in_code(text, start, end))
    is_certain |= is_frame and first_row.lstrip()[:1].isdigit()  # The row has an index or an id.
    is_spaced = bool(_search_spaced_delimiter(text, start, end))
    has_border = False
    for row_start, row_end in _iter_rows(text, end + 1):
        if _is_border(text, row_start, row_end):
            has_border = True
            continue
        row = _split_line(text, dialect, row_start, row_end, has_number=has_number)
        if len(cells) == 1 and (len(row) != 1 or not has_border):
            break
        is_complete = len(row) >= len(cells)
        if is_aligned:
            words = _split_line(text, _WORDS, row_start, row_end, has_number=has_number)
            aligned_cells = _find_aligned_cells(cells, words, row_start - start)
            if len(words) > 1 and aligned_cells.keys() >= columns.keys():
                row = [aligned_cells.get(index, _Cell(0, b"")) for index in range(len(cells))]
            elif is_complete and (dialect is _ALIGNED or is_frame):
                row = row[-len(cells) :]  # A data frame's index has no header.
            elif len(aligned_cells) > 1:
                row = []  # The credential's cell is empty.
            else:
                break
        elif not is_complete and len(row) < 2:
            break
        # Prose has commas too, but its parts have several words.
        is_prose = is_spaced and any(cell.content.count(b" ") > 1 for cell in (*cells, *row))
        edits += _redact_columns(
            row, columns, is_certain=is_certain and is_complete and not is_prose
        )
        edits += _redact_labeled_row(row, classify)
        end = row_end
    return edits, end + 1


def _find_aligned_cells(header: list[_Cell], words: list[_Cell], distance: int) -> dict[int, _Cell]:
    """Return the `words` that are left- or right-aligned with a `header` cell, by its index.

    `distance` is the offset of their line from the header's line.
    """
    starts = {word.start - distance: word for word in words}
    ends = {start + len(word.content): word for start, word in starts.items()}
    return {
        index: word
        for index, (start, name) in enumerate(header)
        if (word := starts.get(start) or ends.get(start + len(name)))
    }


def _iter_rows(text: bytes, start: int) -> Iterator[tuple[int, int]]:
    while start < len(text) and (row := _match_row(text, start)):
        yield row.span()
        start = row.end() + 1


def _has_row_above(text: bytes, dialect: re.Pattern[bytes], start: int, cell_count: int) -> bool:
    for _ in range(2):
        end = max(start - 1, 0)
        start = text.rfind(b"\n", 0, end) + 1
        if not _is_border(text, start, end):
            cells = _split_line(text, dialect, start, end, has_number=False)
            return len(cells) == cell_count > 1 and not text.startswith((b"$", b"#"), start)
    return False


def _split_line(
    text: bytes, dialect: re.Pattern[bytes], start: int, end: int, *, has_number: bool
) -> list[_Cell]:
    if has_number and (prefix := _match_line_number(text, start, end)):
        start = prefix.end()
    return _split_cells(text, dialect, start, end - text.endswith(b"\r", start, end))


def _split_cells(text: bytes, dialect: re.Pattern[bytes], start: int, end: int) -> list[_Cell]:
    """Return the cells between `start` and `end`, without their padding and quotes."""
    cells, line = [], text[start:end]
    for match in dialect.finditer(line):
        if (cell := match["cell"]) is not None:
            content = _match_cell_content(cell) if len(cell) <= _MAX_CELL_BYTES else None
            offset = start + match.start("cell") + (content.start("content") if content else 0)
            cell = content["content"] if content else cell
            cells.append(_Cell(offset, cell))
    return cells


def _find_columns(header: list[_Cell], classify: NameClassifier) -> dict[int, Label]:
    """Return the labels of the credential columns by index, or none if `header` is no header."""
    if not all(_is_column_name(cell.content) for cell in header):
        return {}
    labels = (read_label(cell.content, classify) for cell in header)
    names = b",".join(cell.content for cell in header)
    return {index: label._replace(header=names) for index, label in enumerate(labels) if label}


def _redact_columns(
    row: list[_Cell], columns: dict[int, Label], *, is_certain: bool
) -> Iterator[Edit]:
    for index, label in columns.items():
        if index < len(row):
            start, content = row[index]
            yield from label.redact_value(content, start, is_certain and b" " not in content)


def _redact_labeled_row(row: list[_Cell], classify: NameClassifier) -> Iterator[Edit]:
    """Yield an edit if one of the first two cells is the name of the next."""
    for name, value in itertools.pairwise(row[:3]):
        if (label := read_label(name.content, classify)) and not classify(
            value.content.decode("latin-1")
        ):
            yield from label.redact_value(value.content, value.start)
