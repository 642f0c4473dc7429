"""Constants of the wire format: ATOF's, and Relay's extensions under ``relay.*``."""

from typing import Any, Literal, get_args

VERSION = "0.1"
UUID_PATTERN = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"

type Json = dict[str, Any]

type Category = Literal[
    "agent",
    "function",
    "llm",
    "tool",
    "retriever",
    "embedder",
    "reranker",
    "guardrail",
    "evaluator",
    "custom",
    "unknown",
]
CATEGORIES: tuple[Category, ...] = get_args(Category.__value__)
#: The categories of scopes that are calls, and not containers of other work.
CALL_CATEGORIES = ("llm", "tool", "embedder")
ATTRIBUTE_FLAGS = frozenset({"parallel", "relocatable", "remote", "stateful", "streaming"})

#: The schema of ``data`` that wraps a value which is not an object.
VALUE_SCHEMA = "relay/value"
LOSS_MARK = "relay.loss"
#: The name of the mark in a run that had work which Relay could not record.
UNRECORDED_MARK = "relay.unrecorded"
#: The name of the mark for a request that is not a model call, but whose response a replay needs.
QUERY_MARK = "relay.query"
#: The name of a score's mark, and the key of its metadata.
SCORE = "relay.score"
#: The name of a mark whose data is an imported trajectory, and the key of its metadata.
TRAJECTORY_MARK = "relay.trajectory"
REDACTED = "[REDACTED]"
REDACTED_BYTES = REDACTED.encode()
#: The reason in ``relay.withheld`` on a placeholder for an event that was counted as dropped.
DROPPED = "dropped"
#: The reason in ``relay.withheld`` under ``capture=False``.
CAPTURE_OFF = "capture is off"

# Keys of ``metadata``; docs/atof.md says what each one holds.
STATUS = "relay.status"
ERROR = "relay.error"
OWN_ERROR = "relay.own_error"
UNFINISHED = "relay.unfinished"
WITHHELD = "relay.withheld"
SANITIZED = "relay.sanitized"
FIRST_TOKEN = "relay.time_to_first_token"
ROOT = "relay.root"
OUTSIDE = "relay.outside"
SENT = "relay.sent"
SAME_AS = "relay.same_as"
DIRECT = "relay.direct"
CLIENT = "relay.client"
HOST = "relay.host"
PORT = "relay.port"
REQUEST_OPTIONS = "relay.request_options"
HTTP_STATUS = "relay.http_status"
WIRE = "relay.wire"
UNDECODED = "relay.undecoded"
LATE = "relay.late"
QUESTION = "relay.question"
RETURNED = "relay.returned"
OMITTED_ITEMS = "relay.omitted_items"
ARGUMENT_DIGESTS = "relay.argument_digests"
ARGUMENT_LABELS = "relay.argument_labels"
TIME_ZONES = "relay.time_zones"
OMITTED_FIELDS = "relay.omitted_fields"
TEXT_BYTES = "relay.text_bytes"
BASE64_BYTES = "relay.base64_bytes"
LITERAL_MARKERS = "relay.literal_markers"
MARKER_LINKS = "relay.marker_links"
FIXTURE = "relay.fixture"
INTERCEPTED = "relay.intercepted"
#: On a call that was answered from a baseline: the original's start and end, in microseconds.
REUSED = "relay.reused"
#: On a scorer's scope and on everything inside it: the scorer's name.
SCORER = "relay.scorer"
#: Hashes of a trial's input and output, and of the case that a scorer received.
INPUT_HASH, OUTPUT_HASH, CASE_HASH = "relay.input_hash", "relay.output_hash", "relay.case_hash"
#: On a trial: the hash of its task's code.
CODE_HASH = "relay.code_hash"
#: On a trial or a scorer: the digests of the values, variables, files and packages that it used.
DEPENDENCIES = "relay.dependencies"
#: On a trial: how often a changed dependency has caused the experiment's trials to be replaced.
REVISION = "relay.revision"
#: On a trial that may include a process's first-use costs: the process's CPU seconds during it.
WARM_UP = "relay.warm_up"
