"""The public function that pairs runs for preference training."""

from collections.abc import Callable, Iterable, Iterator

from relay._atof.constants import Json
from relay._formats.datasets.omissions import filter_rows
from relay._formats.datasets.preference import iter_preference_rows
from relay._runs.run import Run


def to_preference(
    runs: Iterable[Run],
    *,
    reward: str | None = None,
    group: str = "case",
    on_omission: Callable[[str], object] | None = None,
) -> Iterator[Json]:
    """Iterate over the rows that `relay convert --to preference` writes for `runs`, as dicts.

    All the runs are read, into a temporary file, before the first row is yielded.

    Args:
        runs: The runs to pair, such as those of `relay.runs`. Each is in at most one pair.
        reward: The name of the score that is higher in the chosen run. By default, it is the only
            numeric or boolean score, and iteration raises `ValueError` if there are several.
        group: The name of the tag that has the same value in both runs of a pair.
        on_omission: Called with the reason for each run that is in no pair.
    """
    return filter_rows(iter_preference_rows(runs, reward, group), on_omission)
