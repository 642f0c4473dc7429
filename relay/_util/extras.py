"""Reports a feature whose optional dependencies are not installed."""

import contextlib
from collections.abc import Iterator
lazy import importlib.metadata
lazy import re

from relay._util.errors import RelayError


class MissingExtraError(RelayError, ImportError):
    """A feature was used whose optional dependencies are not installed."""


@contextlib.contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Convert an `ImportError` in the block to a `MissingExtraError` that names `extra`."""
    try:
        yield
    except ImportError as error:
        raise MissingExtraError(
            f"{feature} needs the '{extra}' extra of atof-relay, and {error.name} is not "
            f"installed. Run: pip install {_format_requirements(extra)}"
        ) from error


def _format_requirements(extra: str) -> str:
    """Return pip's arguments for `extra`, which work wherever Relay was installed from."""
    requirements: list[str] = []
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        requirements = importlib.metadata.requires("atof-relay") or []
    pattern = re.compile(rf"(.+?) *; *extra == ['\"]{extra}['\"]")
    arguments = [f'"{match[1]}"' for match in map(pattern.fullmatch, requirements) if match]
    return " ".join(arguments) or f'"PATH/TO/CLONE[{extra}]"'
