"""Aligns the lines of two runs, and lists their differences."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

from relay._atof.text import encode_json
from relay._formats.diff.lines import Line, LineBuilder
from relay._formats.diff.ordering import iter_inversions
from relay._formats.diff.payloads import PayloadNormalizer, format_value
from relay._formats.run_view import RunView
from relay._spans.span import Span, walk_spans
from relay._spans.text_diff import format_word_diff, iter_blocks, shorten_text

_TRAJECTORY_NOTE = (
    "Not compared, because a trajectory does not record them: request settings, raw payloads, "
    "further choices, unsaved attachments, and inputs, outputs and marks that are not steps."
)
_ABSENT: Any = object()
_MAX_DEPTH = 50
_MAX_DESCRIPTION_CHARACTERS = 300
#: The keys of a message's structure, whose values no line displays.
_STRUCTURE_KEYS = ("role", "type")
_is_history_path = re.compile(r"(new|dropped) messages").match
_is_system_prompt_path = re.compile(r"settings\.(system|instructions)").match
_is_data_path = re.compile(r"\.(arguments|args|input|output|response)\b").search


@attrs.define
class Row:
    """A line and its counterpart. Either is None if the other run has no such line."""

    old: Line | None
    new: Line | None
    #: Whether this is a setting or a system prompt, rather than a step of the agent's behaviour.
    is_setting: bool = False
    #: The number of times that this change occurs. A setting has a row only for the first.
    count: int = 1
    #: The number of steps before this row.
    step_index: int = 0

    @property
    def line(self) -> Line:
        return self.new or self.old or Line((), "", "")

    def format_change(self, context: int = 60) -> str:
        old, new = self.old, self.new
        suffix = f" ({self.count:,} times)" * (self.count > 1)
        if not (old and new):
            text = shorten_text(self.line.text, context)
            return f"{'-' if old else '+'} {self.line.label}: {text}{suffix}"
        label = format_word_diff(old.label, new.label)
        if old.agent_path != new.agent_path:
            label += " in " + format_word_diff(
                " > ".join(old.agent_path), " > ".join(new.agent_path)
            )
        return f"{label}: {format_word_diff(old.text, new.text, context)}{suffix}"


@attrs.frozen
class Comparison:
    rows: list[Row]
    #: Sentences that say what could not be compared.
    notes: list[str]

    @property
    def changes(self) -> list[Row]:
        return [row for row in self.rows if row.old != row.new]

    @property
    def divergence(self) -> Row | None:
        """The first step that differs. None if the runs differ at most in their settings."""
        return next((row for row in self.changes if not row.is_setting), None)

    def format_summary(self) -> str:
        """Describe the first step that differs, and the changed settings, in one line."""
        settings = [row for row in self.changes if row.is_setting]
        if row := self.divergence:
            text = row.format_change(20)
        else:
            text = "; ".join(row.format_change(20) for row in settings)
        text = " ".join(text.splitlines())
        if len(text) > _MAX_DESCRIPTION_CHARACTERS:
            text = text[:_MAX_DESCRIPTION_CHARACTERS] + "…"
        if row and (labels := list(dict.fromkeys(setting.line.label for setting in settings))):
            text += f" (changed: {', '.join(labels[:3])}{', …' * (len(labels) > 3)})"
        return text


def describe_first_difference(old: RunView, new: RunView) -> str | None:
    """Describe in one line where two runs differ. None if they do not."""
    return compare_runs(old, new).format_summary() or None


def compare_runs(old: RunView | None, new: RunView | None) -> Comparison:
    runs = [run for run in (old, new) if run]
    steps_only = len({run.is_trajectory for run in runs}) > 1
    spans = [span for run in runs for span, _ in walk_spans(run.spans)]
    tools = [span for span in spans if span.category == "tool"]
    replayed_tools = {tool.name for tool in tools if tool.is_answered}
    replayed_tools &= {tool.name for tool in tools if tool.children}
    notes = [_TRAJECTORY_NOTE] * any(run.is_trajectory for run in runs)
    if replayed_tools:
        names = ", ".join(sorted(replayed_tools))
        notes.append(f"Not compared, because these tools were replayed: the spans inside {names}.")
    if count := sum(span.is_withheld or span.is_undecoded for span in spans):
        notes.append(f"Not compared, because they were not recorded: {count:,} spans' payloads.")
    old_lines, new_lines = (
        LineBuilder(run, steps_only=steps_only, replayed_tools=replayed_tools).build_lines()
        if run
        else []
        for run in (old, new)
    )
    # A field that a trajectory lacks is no difference from a log.
    is_partial = [bool(steps_only and run and run.is_trajectory) for run in (old, new)]
    trajectory_lines = old_lines if is_partial[0] else new_lines
    if steps_only and all(line.label != "mark" for line in trajectory_lines):
        old_lines, new_lines = (
            [line for line in lines if line.label != "mark"] for lines in (old_lines, new_lines)
        )
    inversions: list[tuple[Span, Span]] = []
    has_equal_spans = False
    if old and new and not (old.is_trajectory or new.is_trajectory):
        (old_digest, old_digests), (new_digest, new_digests) = (
            PayloadNormalizer(run.spans).compute_digests() for run in runs
        )
        for first, second, may_be_concurrent in iter_inversions(
            old.spans, new.spans, old_digests | new_digests
        ):
            if may_be_concurrent:
                names = " and ".join(_describe_spans(first, second, old_lines))
                notes.append(
                    f"Not compared, because they may be in concurrent tasks: the order of {names},"
                    " which is reversed."
                )
            else:
                inversions.append((first, second))
        has_equal_spans = old_digest == new_digest and not inversions
    rows = _build_rows(list(_align_lines(old_lines, new_lines)), is_partial)
    if has_equal_spans and any(row.old != row.new for row in rows):
        # The transcripts differ only because of the timing of concurrent spans.
        rows = [Row(line, attrs.evolve(line, span=None)) for line in old_lines]
    for first, second in inversions:
        _insert_order_row(rows, first, second)
    return Comparison(rows, notes)


def _insert_order_row(rows: list[Row], first: Span, second: Span) -> None:
    """Insert a row for two reordered spans of the old run, unless a line of theirs was removed."""
    spans = {span for span, _ in walk_spans((first, second))}
    indexes = [index for index, row in enumerate(rows) if row.old and row.old.span in spans]
    if any(rows[index].new is None for index in indexes):
        return
    index = indexes[0] if indexes else len(rows)
    anchor = rows[min(index, len(rows) - 1)] if rows else Row(None, None)
    names = _describe_spans(first, second, (row.old for row in rows if row.old))
    old, new = (
        Line(anchor.line.agent_path, "order", ", then ".join(order), span)
        for order, span in ((names, first), (names[::-1], None))
    )
    rows.insert(index, Row(old, new, step_index=anchor.step_index))


def _describe_spans(first: Span, second: Span, lines: Iterable[Line]) -> list[str]:
    """Return distinct names for two spans, with their inputs or their answers in `lines`."""
    answers = {line.span: line.text for line in lines if line.label == "model"}
    names = []
    for span in (first, second):
        value = answers.get(span) if span.category == "llm" else span.input
        names.append(f"{span.name} {shorten_text(format_value(value), 20)}" if value else span.name)
    return [f"{names[0]} #1", f"{names[1]} #2"] if names[0] == names[1] else names


def _align_lines(old: list[Line], new: list[Line]) -> Iterator[tuple[Line | None, Line | None]]:
    """Yield every line of both runs, paired with its equal, its replacement or None."""

    def get_kind(line: Line) -> tuple[str, str]:
        tool_name = line.text.partition(" ")[0] if line.label == "call" else ""
        return "model" if line.label.startswith("model") else line.label, tool_name

    for _, old_range, new_range in iter_blocks(old, new):
        old_lines, new_lines = old[old_range], new[new_range]
        kinds = list(map(get_kind, old_lines)), list(map(get_kind, new_lines))
        for is_same_kind, old_part, new_part in iter_blocks(*kinds):
            if is_same_kind:
                yield from zip(old_lines[old_part], new_lines[new_part], strict=True)
            else:
                yield from ((line, None) for line in old_lines[old_part])
                yield from ((None, line) for line in new_lines[new_part])


def _build_rows(pairs: list[tuple[Line | None, Line | None]], is_partial: list[bool]) -> list[Row]:
    """Return a row for each pair, and one for each changed field that no changed line displays."""
    changed_pairs = [pair for pair in pairs if pair[0] != pair[1]]
    changed_texts = [
        "\n".join({line.text for pair in changed_pairs if (line := pair[side])}) for side in (0, 1)
    ]
    rows: list[Row] = []
    first_paths: dict[tuple[str, ...], str] = {}
    first_rows: dict[tuple[Line | None, Line | None], Row] = {}

    def add_row(row: Row, *, is_repeatable: bool) -> None:
        first_row = first_rows.setdefault((row.old, row.new), row) if is_repeatable else row
        if first_row is row:
            rows.append(row)
        else:
            first_row.count += 1

    for index, (old, new) in enumerate(pairs):
        is_prompt = old != new and all(line.label == "system" for line in (old, new) if line)
        add_row(Row(old, new, is_prompt, step_index=index), is_repeatable=is_prompt)
        if not (old and new):
            continue
        for path, *values in _iter_field_changes("", old.fields, new.fields):
            is_setting = path.startswith("settings.")
            if any(lacks and v is _ABSENT for lacks, v in zip(is_partial, values, strict=True)):
                continue
            has_content = any(value not in (_ABSENT, None, "", [], {}) for value in values)
            if changed_pairs and has_content and (not is_setting or _is_system_prompt_path(path)):
                sides = zip(values, changed_texts, strict=True)
                if all(_is_displayed(path, value, text) for value, text in sides):
                    continue
            texts = list(map(format_value, (None if v is _ABSENT else v for v in values)))
            if texts[0] == texts[1]:
                texts = [encode_json(None if v is _ABSENT else v).decode() for v in values]
            # Later requests repeat a changed response or message.
            change = (path.rpartition(".")[2], *texts)
            if first_paths.setdefault(change, path) != path and _is_history_path(path):
                continue
            old_field, new_field = (
                None
                if value is _ABSENT
                else Line(new.agent_path, path.removeprefix("settings."), text, line.span)
                for line, value, text in zip((old, new), values, texts, strict=True)
            )
            add_row(Row(old_field, new_field, is_setting, step_index=index), is_repeatable=True)
    return rows


def _iter_field_changes(
    path: str, old: Any, new: Any, depth: int = 0
) -> Iterator[tuple[str, Any, Any]]:
    """Yield the path and both values of each innermost field that differs."""
    if depth <= 2:  # A null setting or payload is the same as an absent one.
        old, new = (_ABSENT if value is None else value for value in (old, new))
    if old is new:
        return
    if type(old) is type(new) is dict and depth < _MAX_DEPTH:
        for key in old | new:
            values = old.get(key, _ABSENT), new.get(key, _ABSENT)
            yield from _iter_field_changes(f"{path}.{key}" if path else key, *values, depth + 1)
    elif type(old) is type(new) is list and depth < _MAX_DEPTH:
        keys = ([encode_json(item, sort_keys=True) for item in items] for items in (old, new))
        for is_equal, old_range, new_range in iter_blocks(*keys):
            pairs = itertools.zip_longest(old[old_range], new[new_range], fillvalue=_ABSENT)
            for index, pair in enumerate(() if is_equal else pairs, new_range.start):
                yield from _iter_field_changes(f"{path}[{index}]", *pair, depth + 3)
    elif type(old) is not type(new) or old != new:
        yield path, old, new


def _is_displayed(path: str, value: Any, text: str, depth: int = 0) -> bool:
    """Whether the content of the field at `path` occurs in `text`, that of the changed lines."""
    if type(value) in (dict, list) and depth < _MAX_DEPTH:
        items = value.items() if type(value) is dict else enumerate(value)
        return all(
            key in _STRUCTURE_KEYS or _is_displayed(f"{path}.{key}", item, text, depth + 1)
            for key, item in items
        )
    if value is _ABSENT or value is None:
        return True
    if type(value) is str:
        escaped = encode_json(value).decode()[1:-1]
        return value.startswith("<tool call ") or value in text or escaped in text
    return bool(_is_data_path(path)) and format_value(value) in text
