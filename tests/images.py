"""Builds a valid PNG image, encoded in base64."""

import base64
import struct
import zlib


def make_png_base64(width, height):
    def build_chunk(chunk_type, body):
        return (
            struct.pack(">I", len(body))
            + chunk_type
            + body
            + zlib.crc32(chunk_type + body).to_bytes(4)
        )

    header = build_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    pixels = build_chunk(b"IDAT", zlib.compress(bytes(width + 1) * height))
    return base64.b64encode(
        b"\x89PNG\r\n\x1a\n" + header + pixels + build_chunk(b"IEND", b"")
    ).decode()
