"""Pairs the runs of two batches."""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from relay._formats.diff.lines import LineBuilder
from relay._formats.diff.payloads import PayloadNormalizer, format_value
from relay._formats.run_view import RunView
from relay._spans.request_items import extract_text
from relay._spans.span import walk_spans
from relay._util.sequences import match_groups


def pair_runs[R: RunView](
    old_runs: Sequence[R], new_runs: Sequence[R]
) -> list[tuple[R | None, R | None]]:
    """Pair runs by their ``case`` and ``repeat`` tags, or else by input. None is no counterpart."""
    if len(old_runs) == len(new_runs) == 1:
        return [(old_runs[0], new_runs[0])]
    batches = old_runs, new_runs
    has_trajectory = any(run.is_trajectory for runs in batches for run in runs)
    has_cases = all(any("case" in run.tags for run in runs) for runs in batches)
    counterparts: dict[R, R] = {}

    def build_signature(run: R) -> Hashable:
        if has_trajectory:
            return tuple(LineBuilder(run, steps_only=True).build_lines())
        return PayloadNormalizer(run.spans).compute_digests()[0]

    def match_unpaired(
        old: Sequence[R], new: Sequence[R], get_key: Callable[[R], Hashable]
    ) -> list[tuple[list[R], list[R]]]:
        return match_groups(old, new, lambda run: None if run in counterparts else get_key(run))

    def add_pairs(old: Sequence[R], new: Sequence[R], get_key: Callable[[R], Hashable]) -> None:
        for group in match_unpaired(old, new, get_key):
            for old_run, new_run in zip(*group, strict=False):
                counterparts[old_run], counterparts[new_run] = new_run, old_run

    def get_case(run: R) -> str | None:
        return format_value(run.tags["case"]) if has_cases and "case" in run.tags else None

    key_functions: list[Callable[[R], Hashable]] = [
        lambda run: get_case(run) and (get_case(run), format_value(run.tags.get("repeat"))),
        get_case,
        lambda run: (get_case(run), run.name, _format_input(run), _format_prompt(run)),
        lambda run: (text := _format_input(run)) and (get_case(run), text),
        lambda run: (text := _format_prompt(run)) and (get_case(run), text),
    ]
    for get_key in key_functions:
        for old_group, new_group in match_unpaired(*batches, get_key):
            if len(old_group) + len(new_group) > 2:
                add_pairs(old_group, new_group, build_signature)
                add_pairs(old_group, new_group, _format_indirect_input)
            add_pairs(old_group, new_group, lambda run: True)
    # A name identifies a run if no other run of either batch has it.
    names = Counter(run.name for run in old_runs) | Counter(run.name for run in new_runs)
    add_pairs(*batches, lambda run: (get_case(run), run.name) if names[run.name] == 1 else None)
    pairs: list[tuple[R | None, R | None]] = [(run, counterparts.get(run)) for run in old_runs]
    return pairs + [(None, run) for run in new_runs if run not in counterparts]


def _format_input(run: RunView) -> str | None:
    scope = run.transcript.scope
    if scope is None or scope.input in (None, {}):
        return None
    return format_value(PayloadNormalizer(()).normalize_input(scope)) or None


def _format_indirect_input(run: RunView) -> tuple[str | None, str]:
    """Return the system prompt, and the first input of a span other than a model call."""
    spans = (span for span, _ in walk_spans(run.spans) if span.category != "llm")
    span = next((span for span in spans if span.input not in (None, {})), None)
    value = span and PayloadNormalizer(()).normalize_input(span)
    return _format_prompt(run, "system"), format_value(value)


def _format_prompt(run: RunView, source: str = "user") -> str | None:
    """Return the messages from `source` that precede the run's first model call, or None."""
    for transcript in run.transcript.walk_transcripts():
        steps = itertools.takewhile(lambda step: step.kind != "answer", transcript.steps)
        if texts := [extract_text(step.content) for step in steps if step.source == source]:
            return "\n".join(texts)
    return None
