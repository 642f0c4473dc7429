"""The data from which comparison.js draws two runs side by side."""

from collections.abc import Sequence

from relay._atof.constants import Json
from relay._formats.diff.lines import Line
from relay._formats.diff.runs import compare_runs
from relay._formats.html.payloads import PayloadTable
from relay._formats.html.run_data import RunSerializer
from relay._spans.text_diff import iter_word_changes


def serialize_comparison(pair: Sequence[RunSerializer | None], payloads: PayloadTable) -> Json:
    def serialize_cell(line: Line | None, side: RunSerializer | None) -> list[object] | None:
        if not (line and side):
            return None
        agent_path = " › ".join(line.agent_path)
        return [agent_path, line.label, payloads.intern_value(line.text), side.get_index(line.span)]

    comparison = compare_runs(*(side.run if side else None for side in pair))
    rows, divergence = [], comparison.divergence
    for row in comparison.rows:
        cells = [serialize_cell(row.old, pair[0]), serialize_cell(row.new, pair[1])]
        serialized: Json = {"cells": cells, "isSame": row.old == row.new, "count": row.count}
        if row.old and row.new and row.old != row.new:
            serialized["words"] = [
                old if old == new else [old, new]
                for old, new in iter_word_changes(row.old.text, row.new.text)
            ]
        if row is divergence:
            serialized["divergesAfter"] = row.step_index
        rows.append(serialized)
    run_indexes = [side and side.run_index for side in pair]
    return {"runs": run_indexes, "rows": rows, "notes": comparison.notes}
