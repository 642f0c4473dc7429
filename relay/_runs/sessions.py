"""Groups runs by session, and finds the steps of a run that repeat an earlier run's."""

import re
from collections.abc import Hashable, Iterable, Iterator
lazy import pickle
lazy import tempfile

from relay._runs.run import Run
from relay._spans.request_items import THINKING_PREFIX, canonicalize_arguments, extract_text
from relay._spans.transcript import AgentTranscript, Step

_MIN_PREFIX_LENGTH = 20
_TRUNCATION_MARKER = re.compile(r"(?:\.\.\.|…|[\[(<]\W*truncated\W*)+\Z")


def group_sessions(runs: Iterable[Run]) -> Iterator[tuple[int, Iterator[Run]]]:
    """Yield each session's run count and its runs by start time, in order of first appearance.

    A run without a `session_id` is a group of its own. Sessions may interleave, so from the first
    one on, runs are held in a temporary file until `runs` is exhausted.
    """
    # For each run: its start time, and its offset in the file, or the run if it cannot be pickled.
    groups: dict[str | int, list[tuple[int, int | Run]]] = {}
    with tempfile.TemporaryFile(prefix="relay-") as file:

        def load_run(entry: int | Run) -> Run:
            if isinstance(entry, Run):
                return entry
            file.seek(entry)
            run: Run = pickle.load(file)
            return run

        for index, run in enumerate(runs):
            if not (groups or run.session_id):
                yield 1, iter([run])
                continue
            entry: int | Run = file.tell()
            try:
                file.write(pickle.dumps(run))
            except RecursionError:
                entry = run
            groups.setdefault(run.session_id or index, []).append((run.start or 0, entry))
        for entries in groups.values():
            entries.sort(key=lambda entry: entry[0])
            yield len(entries), (load_run(entry) for _, entry in entries)


class SessionHistory:
    """The messages, tool calls and results of one session so far. Add its runs in start order."""

    def __init__(self) -> None:
        self._texts: set[str] = set()
        self._keys: set[Hashable] = set()

    def add_run(self, run: Run) -> set[Step]:
        """Return the steps of `run`, in any of its transcripts, that only repeat earlier ones.

        Every other step is new. That includes a summary of the history the first time it is sent,
        and a question that the user asks again.
        """
        repeated_steps: set[Step] = set()
        for transcript in run.transcript.walk_transcripts():
            # Equal messages within one request are distinct, so a request is added only as a whole.
            pending_steps: list[Step] = []
            history_steps = _find_history_steps(transcript)
            for step in transcript.steps:
                if step in history_steps and self._is_known(step):
                    repeated_steps.add(step)
                else:
                    pending_steps.append(step)
                if step.kind == "answer":
                    self._add_steps(pending_steps)
                    pending_steps = []
            self._add_steps(pending_steps)
        return repeated_steps

    def _add_steps(self, steps: list[Step]) -> None:
        for step in steps:
            self._texts.add(_normalize_text(step))
            self._keys.update(_iter_keys(step))
            if step.prefill:
                text = extract_text(step.prefill) + extract_text(step.content)
                self._texts.add("".join(text.split()))

    def _is_known(self, step: Step) -> bool:
        if not self._keys.issuperset(_iter_keys(step)):
            return False
        if not (text := _normalize_text(step)) or text in self._texts:
            return True
        # A client may shorten the old messages that it resends.
        prefix = _TRUNCATION_MARKER.sub("", text)
        is_shortened = step.is_copied and len(prefix) >= _MIN_PREFIX_LENGTH
        return is_shortened and any(known.startswith(prefix) for known in self._texts)


class SessionHistories:
    """A `SessionHistory` for each session of a sequence of runs."""

    def __init__(self) -> None:
        self._histories: dict[str, SessionHistory] = {}

    def add_run(self, run: Run) -> set[Step]:
        """Return the repeated steps of `run`. A run without a session has none."""
        if not (run.session_id and run.has_content):
            return set()
        return self._histories.setdefault(run.session_id, SessionHistory()).add_run(run)


def _find_history_steps(transcript: AgentTranscript) -> set[Step]:
    """Return the steps that may be resent history, as opposed to events of this run."""
    steps = transcript.steps
    first_answer_index = next((i for i, step in enumerate(steps) if step.kind == "answer"), 0)
    # A request may end with the questions of earlier runs that failed. Only the last is new.
    messages = [step for step in steps[:first_answer_index] if step.kind == "message"]
    user_messages = [step for step in messages if step.source == "user" and not step.is_copied]
    question = (user_messages or messages)[-1:]
    return {step for step in messages if step not in question} | {
        step for step in steps if step.is_copied or step.kind == "instructions"
    }


def _normalize_text(step: Step) -> str:
    return "".join(THINKING_PREFIX.sub("", extract_text(step.content)).split())


def _iter_keys(step: Step) -> Iterator[Hashable]:
    """Yield a key for each attachment, tool call and tool result of `step`."""
    if not isinstance(step.content, str):
        yield from ((part.url, part.base64) for part in step.content if not isinstance(part, str))
    for call in step.calls:
        signature = call.name, canonicalize_arguments(call.arguments)
        if call.name:
            yield "call", signature
        # The result's text is not compared, because clients clear or shorten old results.
        if call.list_outcomes():
            if call.name:
                yield "result", signature
            if step.kind == "answer" or not call.name:
                yield "result", call.provider_id
