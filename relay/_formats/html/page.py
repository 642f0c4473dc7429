"""Renders runs and the viewer's assets as one self-contained page."""

import base64
import hashlib
import html
import itertools
import re
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from importlib import resources

from relay._atof.constants import CALL_CATEGORIES, INPUT_HASH, SCORER, Json
from relay._atof.text import encode_json
from relay._formats.html.comparison import serialize_comparison
from relay._formats.html.payloads import PayloadTable
from relay._formats.html.run_data import RunSerializer
from relay._formats.run_view import RunView
from relay._spans.totals import Totals
from relay._spans.transcript import Step

# The scripts are concatenated in this order and share one scope, so each may use the definitions of
# earlier ones.
_SCRIPT_NAMES = (
    "elements formats data json payloads lists runs timeline conversation requests"
    " model_calls detail comparison keys"
).split()
# A notebook's file stores its outputs, and its server rejects very large ones.
_MAX_NOTEBOOK_BYTES = 20 << 20
# The page parses a block of texts lazily, on first access.
_TEXTS_PER_BLOCK = 4096

#: Is called with each run in order, and returns its steps that the view of a session omits.
type RepeatFinder[R] = Callable[[R], Container[Step]]


def render_page[R: RunView](
    runs: Iterable[R],
    title: str,
    compared_pairs: Sequence[Sequence[R | None]] = (),
    find_repeats: RepeatFinder[R] = lambda run: (),
    get_list_index: Callable[[R], int] = lambda run: 0,
) -> Iterator[bytes]:
    """Return the HTML page of `runs`, in chunks. Each of `compared_pairs` is shown side by side.

    This reads all of `runs` before it returns, but retains only those that are compared. The page
    lists them by `get_list_index`, which must be constant if there are `compared_pairs`.
    """
    payloads = PayloadTable()
    compared_runs = {run for pair in compared_pairs for run in pair}
    serializers: dict[RunView, RunSerializer] = {}
    encoded_runs: dict[int, tuple[int, bytes]] = {}
    empty_runs: dict[int, R] = {}
    parent_uuids = set()
    for index, run in enumerate(runs):
        serializer = RunSerializer(run, payloads, index, find_repeats(run))
        fields = serializer.to_json() | {"callRecords": list(_iter_call_records(run))}
        if input_hash := run.spans[0].metadata.get(INPUT_HASH):
            fields["inputHash"] = input_hash
        encoded_runs[index] = get_list_index(run), zlib.compress(_encode_data(fields), 1)
        payloads.release_shared_values()
        if run in compared_runs:
            serializers[run] = serializer
        if run.has_content:
            parent_uuids.add(run.spans[0].parent_uuid)
        elif not compared_pairs:  # A comparison refers to its runs by index.
            empty_runs[index] = run
    # A run without content is omitted if it encloses a run that has content.
    for index, run in empty_runs.items():
        if not parent_uuids.isdisjoint(span.uuid for span in run.walk()):
            del encoded_runs[index]
    page_data = {
        "comparisons": [
            serialize_comparison([serializers[run] if run else None for run in pair], payloads)
            for pair in compared_pairs
        ],
        "blockSize": _TEXTS_PER_BLOCK,
        "links": payloads.links,
    }

    def iter_data() -> Iterator[bytes]:
        yield b'<script type="application/json">%b,"runs":[' % _encode_data(page_data)[:-1]
        entries = sorted(encoded_runs.values(), key=lambda entry: entry[0])
        for position, (_, encoded_run) in enumerate(entries):
            yield b"," * bool(position) + zlib.decompress(encoded_run)
        yield b"]}</script>"
        for block in itertools.batched(payloads.interned_texts, _TEXTS_PER_BLOCK, strict=False):
            yield b'\n<script type="application/json">%b</script>' % _encode_data(block)

    return _fill_template(title, iter_data, b"'none'")


def render_served_page(title: str) -> tuple[bytes, str]:
    """Return a page that requests its runs from its server, and its content security policy."""
    fields = serialize_bundle([]) | {"isServed": True}
    element = b'<script type="application/json">%b</script>' % _encode_data(fields)
    page = b"".join(_fill_template(title, lambda: iter([element]), b"'self'"))
    [policy] = re.findall(rb'<meta http-equiv="Content-Security-Policy" content="([^"]+)"', page)
    return page, policy.decode()


def serialize_bundle[R: RunView](
    runs: Sequence[R],
    compared_pairs: Sequence[Sequence[R]] = (),
    find_repeats: RepeatFinder[R] = lambda run: (),
) -> Json:
    """Return the data that `render_page` would embed, for a served page to load."""
    payloads = PayloadTable()
    serializers = {
        run: RunSerializer(run, payloads, index, find_repeats(run))
        for index, run in enumerate(runs)
    }
    return {
        "runs": [serializer.to_json() for serializer in serializers.values()],
        "comparisons": [
            serialize_comparison([serializers[run] for run in pair], payloads)
            for pair in compared_pairs
        ],
        "links": payloads.links,
        "texts": (texts := list(payloads.interned_texts)),
        "blockSize": len(texts),
    }


def _iter_call_records(run: RunView) -> Iterator[tuple[object, ...]]:
    """Yield the `CallRecord` of each call, from which statistics.mjs computes its groups."""
    for span in run.walk():
        if span.category in CALL_CATEGORIES and not (span.is_mark or SCORER in span.metadata):
            totals = Totals.of([span])
            yield (
                *("tool" if span.category == "tool" else "model", span.model or span.name),
                *(span.seconds, totals.failures, totals.prompt_tokens, totals.completion_tokens),
                *(totals.known_cost, totals.unpriced_calls),
            )


def _encode_data(value: object) -> bytes:
    # With every "<" escaped, no payload can close the script element.
    return encode_json(value).replace(b"<", b"\\u003c")


def render_notebook_frame(run: RunView) -> str:
    """Return the page in a sandboxed iframe, without access to the notebook or the network."""
    page = b"".join(render_page([run], run.name))
    if len(page) > _MAX_NOTEBOOK_BYTES:
        return f"<pre>{html.escape(repr(run))}\nToo large for a notebook: use relay view.</pre>"
    return (
        '<iframe sandbox="allow-scripts allow-popups allow-popups-to-escape-sandbox"'
        ' style="width: 100%; height: 720px; border: 1px solid #8884" title="Relay"'
        f' srcdoc="{html.escape(page.decode())}"></iframe>'
    )


def _fill_template(
    title: str, iter_data: Callable[[], Iterator[bytes]], connect_source: bytes
) -> Iterator[bytes]:
    scripts = (_read_asset(f"script/{name}.js") for name in _SCRIPT_NAMES)
    script = b'"use strict";\n' + b"\n".join(scripts)
    style = _read_asset("viewer.css")
    substitutions = {
        b"title": html.escape(title).encode(errors="replace"),
        # Imports inherit a nonce, but not a hash. No payload can contain the digest of itself.
        b"nonce": _compute_csp_hash(itertools.chain([title.encode(errors="replace")], iter_data())),
        b"connect-source": connect_source,
        b"import-map": _build_import_map(),
        b"style-hash": _compute_csp_hash([style]),
        b"script": script,
        b"style": style,
    }
    for index, segment in enumerate(_read_asset("viewer.html").split(b"@@")):
        if segment == b"data":
            yield from iter_data()
        else:
            yield substitutions[segment] if index % 2 else segment


def _build_import_map() -> bytes:
    """Return an import map that has each ES module as a ``data:`` URL."""
    imports = {}
    names = (path.name for path in resources.files(__package__).joinpath("modules").iterdir())
    for name in sorted(name for name in names if name.endswith(".mjs")):
        # A relative specifier cannot be resolved against a data: URL.
        source = re.sub(
            rb'(?:(?<=from ")|(?<=import "))\./', b"viewer/", _read_asset(f"modules/{name}")
        )
        encoded = base64.b64encode(source + f"//# sourceURL={name}".encode()).decode()
        imports[f"viewer/{name}"] = f"data:text/javascript;base64,{encoded}"
    return encode_json({"imports": imports})


def _read_asset(name: str) -> bytes:
    # Read as text, since a browser normalizes line endings to "\n" before it hashes a script.
    return resources.files(__package__).joinpath(name).read_text("utf-8").encode()


def _compute_csp_hash(chunks: Iterable[bytes]) -> bytes:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return base64.b64encode(digest.digest())
