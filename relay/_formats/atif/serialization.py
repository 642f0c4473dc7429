"""Converts between the ATIF model and JSON values, without validating or copying payloads."""

import functools
from typing import Any, get_args

import attrs
lazy import cattrs

from relay._atof.constants import Json


def unstructure_model(instance: attrs.AttrsInstance) -> Json:
    """Return the JSON of a model instance, without its None fields. Payloads are shared."""
    # Importing cattrs for this would take longer than recording a short program does.
    document: Json = {}
    for name, has_models in _describe_fields(type(instance)):
        if (value := getattr(instance, name)) is None:
            continue
        if not has_models:
            document[name] = value
        elif type(value) is list:
            document[name] = [unstructure_model(item) for item in value]
        else:
            document[name] = unstructure_model(value)
    return document


def structure_model[T](document: Json, model_class: type[T]) -> T:
    """Return `document` as a `model_class`, without type checks. See `repair_trajectory`."""
    return _get_converter().structure(document, model_class)


@functools.cache
def _describe_fields(model_class: Any) -> list[tuple[str, bool]]:
    """Return each field's name, and whether it has model instances."""
    return [(field.name, not _is_plain_json(field.type)) for field in attrs.fields(model_class)]


@functools.cache
def _get_converter() -> cattrs.Converter:
    converter = cattrs.Converter(detailed_validation=False)
    # cattrs would otherwise rebuild every list and dict of a payload.
    converter.register_structure_hook_func(_is_plain_json, lambda value, _: value)
    return converter


def _is_plain_json(annotation: Any) -> bool:
    """Whether `annotation` contains no model class, so that its values need no conversion."""
    return not attrs.has(annotation) and all(map(_is_plain_json, get_args(annotation)))
