"""The public functions that create scopes and marks."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypedDict, Unpack, overload

from relay._atof.constants import CATEGORIES, Category, Json
from relay._atof.encoding import NULL
from relay._bus.dispatcher import Subscriptions, bus
from relay._bus.recording_context import get_recording_context
from relay._bus.reporting import report_bug
from relay._scopes.emitter import emit_mark
from relay._scopes.options import DEFAULT_OPTIONS, UNSET, ScopeOptions, encode_schema
from relay._scopes.sampling import get_session_key, is_sampled
from relay._scopes.scope import Scope, current
from relay._values.snapshot import take_snapshot

#: A name (version "1"), a name and a version, or ATOF's ``{"name": ..., "version": ...}``.
type Schema = str | tuple[str, str] | Mapping[str, str]

_CATEGORY_SET = frozenset(CATEGORIES)


class ScopeArguments(TypedDict, total=False):
    """The options of every scope function. `scope` documents them."""

    attributes: Iterable[str]
    metadata: Mapping[str, Any] | None
    schema: Schema | None
    parent: Scope | None
    capture: bool
    exclude: Iterable[str]


@overload
def scope(
    name: str | None = None,
    input: Any = None,
    *,
    category: Category = "function",
    subtype: str | None = None,
    **options: Unpack[ScopeArguments],
) -> Scope: ...
@overload
def scope[F: Callable[..., Any]](name: F) -> F: ...
def scope(
    name: Any = None,
    input: Any = None,
    *,
    category: Category = "function",
    subtype: str | None = None,
    **options: Unpack[ScopeArguments],
) -> Any:
    """Create a `Scope` for one unit of work, of any ATOF category.

    Use the result in a ``with`` or ``async with`` block, or as a decorator, which records each call
    with its arguments and its result. ``@relay.scope`` also works without parentheses. The input is
    copied on the caller's thread when the scope starts, and the output when it ends. While there is
    no subscriber, nothing is recorded.

    Args:
        name: The scope's name. A decorator uses the function's name by default.
        input: The input to record. A decorator uses the call's arguments by default.
        category: An ATOF category, such as ``"retriever"`` or ``"guardrail"``.
        subtype: A name such as ``"vendor.name"``. It is required with ``category="custom"``, and
            not allowed otherwise.
        attributes: ATOF flags, such as ``"parallel"`` or ``"remote"``.
        metadata: A mapping that is recorded with the start and with the end.
        schema: The schema of the payloads: a name, or a name and a version.
        parent: The parent scope, which is the current scope by default. None starts a new run.
        capture: False records timing and status, but no input, output or metadata. Nested scopes
            and marks do not inherit it.
        exclude: Names of arguments, or keys of the input, to omit from the recorded input.

    Raises:
        TypeError: An option is unknown, or an argument has the wrong type.
        ValueError: `category` is unknown, or is inconsistent with `subtype`.
    """
    scope_options = DEFAULT_OPTIONS
    if category != "function" or subtype:
        scope_options = ScopeOptions(
            profile=_encode_profile(category := category or "function", subtype)
        )
    elif not options and type(name) is str:
        return Scope(name, category, input)
    return _create_scope(name, category, input, scope_options, **options)


@overload
def agent(
    name: str | None = None,
    input: Any = None,
    *,
    version: str | None = None,
    **options: Unpack[ScopeArguments],
) -> Scope: ...
@overload
def agent[F: Callable[..., Any]](name: F) -> F: ...
def agent(
    name: Any = None,
    input: Any = None,
    *,
    version: str | None = None,
    **options: Unpack[ScopeArguments],
) -> Any:
    """Create a `Scope` for an agent.

    An agent inside another agent or a tool is a subagent. Any other agent starts a new run. Use the
    result in a ``with`` block or as a decorator, as with `relay.scope`.

    Args:
        name: The agent's name. A decorator uses the function's name by default.
        input: The agent's task. A decorator uses the call's arguments by default.
        version: The agent's version, which is recorded in its metadata.
        **options: ``attributes``, ``metadata``, ``schema``, ``parent``, ``capture`` and
            ``exclude``, as for `relay.scope`.
    """
    if version is not None:
        options["metadata"] = {
            "version": str(version),
            **_copy_metadata(options.get("metadata") or {}),
        }
    if options or type(name) is not str:
        return _create_scope(name, "agent", input, DEFAULT_OPTIONS, **options)
    return Scope(name, "agent", input)


@overload
def llm(
    model: str | None = None, request: Any = None, **options: Unpack[ScopeArguments]
) -> Scope: ...
@overload
def llm[F: Callable[..., Any]](model: F) -> F: ...
def llm(model: Any = None, request: Any = None, **options: Unpack[ScopeArguments]) -> Any:
    """Create a `Scope` for a model call.

    Assign the provider's response to the scope's `output`, or pass its stream through
    `Scope.stream`. If `relay.instrument` captures the same call inside the scope, it supplies the
    response, and the call is recorded once. Starting the scope raises `BudgetExceeded` if an
    enclosing `relay.budget` is exhausted.

    Args:
        model: The model's name. By default a decorator uses the request's ``model``, or else the
            function's name.
        request: The request, in the provider's format. A decorator finds it among the call's
            arguments by default.
        **options: ``attributes``, ``metadata``, ``schema``, ``parent``, ``capture`` and
            ``exclude``, as for `relay.scope`.
    """
    if options or type(model) is not str:
        return _create_scope(model, "llm", request, DEFAULT_OPTIONS, **options)
    return Scope(model, "llm", request)


@overload
def tool(
    name: str | None = None,
    arguments: Any = None,
    *,
    call_id: str | None = None,
    **options: Unpack[ScopeArguments],
) -> Scope: ...
@overload
def tool[F: Callable[..., Any]](name: F) -> F: ...
def tool(
    name: Any = None,
    arguments: Any = None,
    *,
    call_id: str | None = None,
    **options: Unpack[ScopeArguments],
) -> Any:
    """Create a `Scope` for a tool call.

    Use the result as a decorator, or in a ``with`` block that assigns the tool's result to the
    scope's `output`.

    Args:
        name: The tool's name. A decorator uses the function's name by default.
        arguments: The tool's arguments. A decorator uses the call's arguments by default.
        call_id: The id that the model assigned to this call. Without one, the call is matched to
            the model's tool call by name.
        **options: ``attributes``, ``metadata``, ``schema``, ``parent``, ``capture`` and
            ``exclude``, as for `relay.scope`.
    """
    scope_options = DEFAULT_OPTIONS
    if call_id is not None:
        scope_options = ScopeOptions(b"[]", take_snapshot({"tool_call_id": str(call_id)}))
    if options or type(name) is not str:
        return _create_scope(name, "tool", arguments, scope_options, **options)
    return Scope(name, "tool", arguments, scope_options)


def mark(
    name: str,
    data: Any = None,
    *,
    category: Category | None = None,
    subtype: str | None = None,
    metadata: Mapping[str, Any] | None = None,
    schema: Schema | None = None,
) -> None:
    """Record a point in time, under the current scope.

    The data is copied on the caller's thread, and delivered to subscribers in the background.

    Args:
        name: The mark's name.
        data: Any value. A mark that has data becomes a system step in ATIF.
        category: An ATOF category. A plain mark has none.
        subtype: A name such as ``"vendor.name"``. It is required with ``category="custom"``, and
            not allowed otherwise.
        metadata: A mapping that is recorded with the mark.
        schema: The schema of `data`: a name, or a name and a version.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: `category` is unknown, or is inconsistent with `subtype`.
    """
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {type(name).__name__}")
    profile = _encode_profile(category, subtype) if category or subtype else NULL
    encoded_schema = _parse_schema(schema) if schema else NULL
    metadata_dict = None if metadata is None else _copy_metadata(metadata)
    if not bus.has_subscribers:
        return
    subscriptions: Subscriptions = ()
    try:
        recording = get_recording_context()
        if not (subscriptions := bus.select_subscriptions(category, recording)):
            return
        parent_uuid = links = None
        if parent := current():
            if not (context := parent._get_context()).is_sampled:
                return
            parent_uuid, links = (
                parent._uuid,
                context.get_run_links() if parent._is_invisible() else None,
            )
        elif not is_sampled(get_session_key(recording.tags, metadata_dict)):
            return
        emit_mark(
            subscriptions,
            parent_uuid,
            name,
            links,
            recording,
            category,
            profile,
            data,
            encoded_schema,
            metadata_dict,
        )
    except Exception as error:
        report_bug("recording a mark", error)
        bus.record_loss(subscriptions)


def _create_scope(
    name: Any,
    category: str,
    input: Any,
    scope_options: ScopeOptions,
    /,
    *,
    attributes: Iterable[str] = (),
    metadata: Mapping[str, Any] | None = None,
    schema: Schema | None = None,
    parent: Scope | None = UNSET,
    capture: bool = True,
    exclude: Iterable[str] = (),
    **unknown_options: object,
) -> Any:
    """Validate the options and create a scope. If `name` is a function, decorate it."""
    if unknown_options:
        raise TypeError(f"unknown scope option {min(unknown_options)!r}")
    if not (parent is UNSET or parent is None or isinstance(parent, Scope)):
        raise TypeError(f"parent must be a Scope or None, not {type(parent).__name__}")
    is_function = callable(name) or isinstance(name, classmethod | property)
    if not (is_function or isinstance(name, str | None)):
        raise TypeError(f"name must be a string, not {type(name).__name__}")
    scope_options = ScopeOptions(
        take_snapshot(sorted(_parse_names(attributes, "attributes")))
        if attributes
        else scope_options.attributes,
        scope_options.profile,
        _parse_schema(schema) if schema else NULL,
        bool(capture),
        _parse_names(exclude, "exclude") if exclude else scope_options.exclude,
    )
    scope_name = str.__str__(name) if isinstance(name, str) else ""
    new_scope = Scope(scope_name, category, input, scope_options, parent)
    if metadata is not None:
        new_scope.metadata = _copy_metadata(metadata)
    return new_scope(name) if is_function else new_scope


def _parse_names(values: Iterable[str], option_name: str) -> frozenset[str]:
    names = frozenset([values] if isinstance(values, str) else values)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"{option_name} must contain only str, not {type(name).__name__}")
    return names


def _copy_metadata(metadata: Mapping[str, Any]) -> Json:
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a mapping, not {type(metadata).__name__}")
    return dict(metadata)


def _encode_profile(category: str | None, subtype: str | None) -> bytes:
    if category is not None and category not in _CATEGORY_SET:
        raise ValueError(
            f"unknown category {category!r}: use one of {', '.join(CATEGORIES)}, "
            "or 'custom' with a subtype"
        )
    if (category == "custom") != bool(subtype) or not isinstance(subtype, str | None):
        raise ValueError(
            "subtype must be a str with category='custom', and None otherwise; "
            f"got category={category!r}, subtype={subtype!r}"
        )
    return take_snapshot({"subtype": subtype}) if subtype else NULL


def _parse_schema(schema: Schema) -> bytes:
    match schema:
        case str(name):
            return encode_schema(name)
        case (str(name), str(version)) | {"name": str(name), "version": str(version)}:
            return encode_schema(name, version)
    raise TypeError(f"schema must be a name, or a name and a version, as strings, not {schema!r}")
