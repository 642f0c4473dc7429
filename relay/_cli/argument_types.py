"""Parses and validates the values of command-line options."""

import argparse
import contextlib
import math
import re
lazy from urllib.parse import urlsplit


def parse_size(text: str) -> int:
    units = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
    return math.ceil(_parse_quantity(text.upper().removesuffix("B"), units, "a size such as 50G"))


def parse_age(text: str) -> float:
    units = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
    return _parse_quantity(text, units, "an age such as 30d")


def _parse_quantity(text: str, units: dict[str, int], description: str) -> float:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)(\D*)", text)
    if match and match[2] in units and float(match[1]):
        return float(match[1]) * units[match[2]]
    raise argparse.ArgumentTypeError(f"expected {description}, above 0, not {text!r}")


def parse_cost(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (cost := float(text)) < float("inf"):
            return cost
    raise argparse.ArgumentTypeError(f"expected a non-negative number of dollars, not {text!r}")


def parse_port(text: str) -> int:
    if not (text.isdecimal() and int(text) <= 65535):
        raise argparse.ArgumentTypeError(f"expected a port from 0 to 65535, not {text!r}")
    return int(text)


def parse_upstream(text: str) -> tuple[str, str]:
    name, _, url = text.partition("=")
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        if is_url and re.fullmatch(r"[A-Za-z][\w-]*", name, re.ASCII):
            return name.lower(), url
    raise argparse.ArgumentTypeError(f"expected NAME=URL with an http or https URL, not {text!r}")


def parse_grouping(text: str) -> str:
    if text not in ("run", "model", "tool") and not re.fullmatch(r"tag:[^,]+(,[^,]+)*", text):
        raise argparse.ArgumentTypeError(f"expected run, model, tool or tag:KEY, not {text!r}")
    return text


def parse_shard(text: str) -> tuple[int, int]:
    number, _, count = text.partition("/")
    if not (number.isdecimal() and count.isdecimal() and 1 <= int(number) <= int(count)):
        raise argparse.ArgumentTypeError(f"expected K/N with K from 1 to N, not {text!r}")
    return int(number), int(count)


def parse_count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a non-negative integer, not {text!r}")
    return int(text)
