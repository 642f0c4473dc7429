"""Keeps the fields that only one version of ATIF has, in an extension or in an ``extra``."""

from collections.abc import Set

from relay._atof.constants import Json
from relay._formats.atif.v2.vocabulary import V1_NAMESPACE, V2_FIELDS_KEY
from relay._util.dicts import ensure_dict, omit_keys


def pop_v2_fields(extra: Json, names: Set[str]) -> Json:
    """Remove and return the fields in `names` that `extra` has kept from a v2.0 file."""
    if type(stored_fields := extra.get(V2_FIELDS_KEY)) is not dict:
        return {}
    if stored_fields.keys() <= names:
        del extra[V2_FIELDS_KEY]
        return stored_fields.copy()
    extra[V2_FIELDS_KEY] = omit_keys(stored_fields, *names)
    return {name: value for name, value in stored_fields.items() if name in names}


def add_compat(fields: Json, compat: Json, extra: Json | None = None) -> None:
    """Add the extension that holds what only v1 has, unless `compat` and `extra` are empty."""
    if extra:
        compat["extra"] = extra
    if compat:
        fields["extensions"] = ensure_dict(fields.pop("extensions", None)) | {V1_NAMESPACE: compat}


def pop_compat(fields: Json) -> Json:
    """Remove and return the extension that holds what only v1 has."""
    extensions = dict(fields.get("extensions") or {})
    compat: Json = extensions.pop(V1_NAMESPACE, {})
    fields["extensions"] = extensions
    if not extensions:
        del fields["extensions"]
    return compat


def add_unmapped_fields(extra: Json, fields: Json) -> Json | None:
    """Add the `fields` that are not empty to `extra`. Return `extra`, or None if it is empty."""
    if fields := {key: value for key, value in fields.items() if value not in (None, [], {})}:
        extra[V2_FIELDS_KEY] = ensure_dict(extra.get(V2_FIELDS_KEY)) | fields
    return extra or None
