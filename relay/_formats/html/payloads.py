"""Deduplicates the page's payloads, so that each is stored once."""

import hashlib
import marshal
from collections.abc import Callable, Hashable, Iterable
lazy from compression import zstd

from relay._atof.text import encode_json
from relay._formats.html.markdown import has_markdown_syntax, parse_markdown

#: The payload id that replaces the messages in a request's fields. They are stored as links.
MESSAGES_PLACEHOLDER = 0
_MAX_KEY_CHARACTERS = 64
_TEXTS_PER_BATCH = 512
# Parsing takes about a second for a million characters. Texts beyond these limits are plain.
_MAX_MARKDOWN_CHARACTERS = 100_000
_MAX_MARKDOWN_CHARACTERS_PER_PAGE = 2_000_000
# A "[" can take as long to parse as this many other characters.
_CHARACTERS_PER_BRACKET = 40


class PayloadTable:
    """Gives each distinct payload an id: positive for text, negative for other JSON, 0 for None."""

    def __init__(self) -> None:
        # A long text is keyed by its digest, and is kept only in compressed form.
        self._ids_by_key: dict[str | bytes | None, int] = {None: 0}
        self._compressed_batches: list[bytes] = []
        self._current_batch: list[str | None] = [None]
        self._link_indexes: dict[tuple[int, int], int] = {(0, 0): 0}
        self._equivalence_ids: dict[Hashable, int] = {}
        # Requests share the objects of their earlier messages, so those need no second encoding.
        self._identity_cache: dict[int, tuple[int, object]] = {}
        self._markdown_ids: dict[str, int] = {}
        self._markdown_characters = 0
        #: Conversations, as linked lists. A link is the previous link's index, a message's payload
        #: id, and an id that is equal for messages with the same normalized content.
        self.links: list[tuple[int, int, int]] = [(0, 0, 0)]

    @property
    def interned_texts(self) -> Iterable[str | None]:
        """The text of each payload, in the order of the ids' absolute values."""
        for batch in self._compressed_batches:
            yield from marshal.loads(zstd.decompress(batch))
        yield from self._current_batch

    def intern_value(self, value: object) -> int:
        if value is None:
            return 0
        if type(value) is str:
            return self._intern_text(value)
        return -self._intern_text(encode_json(value).decode())

    def _intern_text(self, text: str) -> int:
        is_short = len(text) <= _MAX_KEY_CHARACTERS
        key = text if is_short else hashlib.sha256(text.encode(errors="surrogatepass")).digest()
        if (text_id := self._ids_by_key.get(key)) is None:
            text_id = self._ids_by_key[key] = len(self._ids_by_key)
            self._current_batch.append(text)
            if len(self._current_batch) == _TEXTS_PER_BATCH:
                self._compressed_batches.append(
                    zstd.compress(marshal.dumps(self._current_batch), 1)
                )
                self._current_batch = []
        return text_id

    def intern_markdown(self, text: str) -> int:
        """Return the id of the parsed Markdown of `text`, or 0 if it is shown as plain text."""
        if (tree_id := self._markdown_ids.get(text)) is not None:
            return tree_id
        if (
            len(text) > _MAX_MARKDOWN_CHARACTERS
            or self._markdown_characters > _MAX_MARKDOWN_CHARACTERS_PER_PAGE
            or not has_markdown_syntax(text)
        ):
            return 0
        self._markdown_characters += len(text) + _CHARACTERS_PER_BRACKET * text.count("[")
        tree_id = self._markdown_ids[text] = self.intern_value(parse_markdown(text))
        return tree_id

    def intern_shared(self, value: object) -> int:
        """Like `intern_value`, but cache the id by identity, for objects that requests share."""
        if (entry := self._identity_cache.get(id(value))) is None:
            entry = self._identity_cache[id(value)] = self.intern_value(value), value
        return entry[0]

    def release_shared_values(self) -> None:
        """Drop the references that `intern_shared` holds, so that their run can be freed."""
        self._identity_cache.clear()

    def intern_link(
        self, previous_index: int, message: object, normalize: Callable[[], Iterable[str]]
    ) -> int:
        """Return the index of the link that appends `message` to the link at `previous_index`.

        `normalize` returns the message's normalized lines. It is called only for a new link.
        """
        message_id = self.intern_shared(message)
        if (index := self._link_indexes.get((previous_index, message_id))) is None:
            index = self._link_indexes[previous_index, message_id] = len(self.links)
            # A digest takes less memory than the lines.
            lines = list(normalize())
            key = hashlib.sha256(encode_json(lines)).digest() if lines else message_id
            equivalence_id = self._equivalence_ids.setdefault(key, len(self._equivalence_ids))
            self.links.append((previous_index, message_id, equivalence_id))
        return index
