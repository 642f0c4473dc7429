"""Writes the media files of trajectories atomically, readable only by their owner."""

import hashlib
import re
from pathlib import Path

from relay._atof.text import decode_base64
from relay._formats.atif.parts import MediaStore
from relay._providers.messages import Media
from relay._util.files import write_atomically


def create_media_store(directory: Path) -> MediaStore:
    """Return a function that saves inline media under `directory`, named by content hash."""

    def store_media(media: Media) -> str | None:
        try:
            content = decode_base64(media.base64 or "")
        except ValueError:
            return None
        subtype = (media.media_type or "").partition("/")[2]
        extension = subtype if re.fullmatch(r"[A-Za-z0-9]{1,16}", subtype) else "bin"
        relative_path = f"media/{hashlib.sha256(content).hexdigest()[:32]}.{extension}"
        if not (directory / relative_path).exists():
            write_atomically(directory / relative_path, [content])
        return relative_path

    return store_media
