"""Loads and validates an evaluation's cases."""

import csv
import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

type Case = Mapping[str, Any]
type CaseSource = Iterable[Case] | str | os.PathLike[str]

_DELIMITERS = ",;\t|"
_REQUIRED_FIELDS = ("id", "input")


def load_cases(source: CaseSource) -> dict[str, Case]:
    """Return the cases by id, as text. Raises `ValueError`, with the location of an invalid one."""
    entries: Iterable[tuple[str, object]]
    if isinstance(source, str | os.PathLike):
        source_name, entries = os.fspath(source), _read_file(Path(source))
    elif isinstance(source, Iterable) and not isinstance(source, Mapping):
        source_name = "cases"
        entries = ((f"cases[{index}]", case) for index, case in enumerate(source))
    else:
        raise TypeError(f"cases must be a list of mappings or a path, not {type(source).__name__}")
    cases: dict[str, Case] = {}
    locations: dict[str, str] = {}
    for location, case in entries:
        if not isinstance(case, Mapping):
            raise ValueError(f"{location}: a case must be a mapping, not {type(case).__name__}")
        for field in _REQUIRED_FIELDS:
            if field not in case:
                raise ValueError(f"{location}: the case has no {field!r}, only {list(case)}")
        case_id = case["id"]
        if isinstance(case_id, bool) or not (isinstance(case_id, str | int) and f"{case_id}"):
            raise ValueError(f"{location}: id must be a non-empty str or an int, not {case_id!r}")
        if (key := f"{case_id}") in cases:
            raise ValueError(f"{location}: duplicate case id {key!r}, first at {locations[key]}")
        cases[key], locations[key] = case, location
    if not cases:
        raise ValueError(f"{source_name}: there are no cases")
    return cases


def _read_file(path: Path) -> Iterator[tuple[str, object]]:
    data = path.expanduser().read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line_number = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}:{line_number}: the file is not UTF-8; save it as UTF-8") from None
    match path.suffix.lower():
        case ".csv" | ".tsv":
            return _parse_csv(path, text)
        case ".jsonl" | ".ndjson":
            return _parse_jsonl(path, text)
    raise ValueError(f"{path}: a case file's name must end in .jsonl, .ndjson, .csv or .tsv")


def _parse_jsonl(path: Path, text: str) -> Iterator[tuple[str, object]]:
    for line_number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            if line.strip():
                yield f"{path}:{line_number}", json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}:{line_number}: invalid JSON: {error.msg}") from None


def _parse_csv(path: Path, text: str) -> Iterator[tuple[str, object]]:
    """Yield the rows after the header, which is the first row with the required columns."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    headers = [
        (*header, delimiter)
        for delimiter in _DELIMITERS
        if (header := _find_header(text, delimiter))
    ]
    if not headers:
        if text.strip():
            raise ValueError(f"{path}:1: no header row has the columns 'id' and 'input'")
        return
    header_line, names, has_padding, delimiter = min(headers)
    if duplicates := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"{path}:{header_line}: duplicate column {duplicates[0]!r}")
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=delimiter,
        skipinitialspace=has_padding,
        strict=True,
    )
    line_number = 1
    try:
        for row in reader:
            location = f"{path}:{line_number}"
            if line_number > header_line and any(map(str.strip, row)):
                if any(row[len(names) :]) or any(names[len(row) :]):
                    raise ValueError(f"{location}: expected {len(names)} fields, not {len(row)}")
                case = {name: value for name, value in zip(names, row, strict=False) if name}
                yield location, case | {"id": case["id"].strip()}
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}:{line_number}: invalid CSV: {error}") from None


def _find_header(text: str, delimiter: str) -> tuple[int, list[str], bool] | None:
    """Return the header's last line number, its names, and whether spaces follow its delimiters."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    for row in reader:
        names = [
            name.lower() if name.lower() in _REQUIRED_FIELDS else name
            for name in map(str.strip, row)
        ]
        if all(field in names for field in _REQUIRED_FIELDS):
            return reader.line_num, names, all(cell.startswith(" ") for cell in row[1:])
    return None
