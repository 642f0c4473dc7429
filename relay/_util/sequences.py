"""Compares two sequences."""

import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence


def count_common_prefix[T](
    first: Sequence[T], second: Sequence[T], is_different: Callable[[T, T], bool] = operator.ne
) -> int:
    differences = map(is_different, first, second, strict=False)
    return next(itertools.compress(itertools.count(), differences), min(len(first), len(second)))


def match_groups[T](
    first: Iterable[T], second: Iterable[T], get_key: Callable[[T], Hashable]
) -> list[tuple[list[T], list[T]]]:
    """Return the items of `first` and of `second` for each key that both have, except None."""
    groups: dict[Hashable, tuple[list[T], list[T]]] = {}
    for side, items in enumerate((first, second)):
        for item in items:
            if (key := get_key(item)) is not None:
                groups.setdefault(key, ([], []))[side].append(item)
    return list(filter(all, groups.values()))
