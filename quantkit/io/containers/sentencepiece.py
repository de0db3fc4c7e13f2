"""A minimal protobuf reader for SentencePiece's tokenizer.model."""

from collections.abc import Iterator
from typing import Any

PIECE = 1  # the number of the repeated field that holds the tokens
_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise ValueError("a varint does not end")


def read_fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """Yield each field of a message as (field number, integer or bytes)."""
    position = 0
    while position < len(data):
        tag, position = _varint(data, position)
        number, wire = divmod(tag, 8)
        if wire == _VARINT:
            value, position = _varint(data, position)
            yield number, value
            continue
        if wire != _SIZED and wire not in _FIXED_BYTES:
            raise ValueError(f"a field has the wire type {wire}")
        size, start = _varint(data, position) if wire == _SIZED else (_FIXED_BYTES[wire], position)
        if (position := start + size) > len(data):
            raise ValueError("it ends in the middle of a field")
        yield number, data[start:position]


def count_pieces(data: bytes) -> int | None:
    """Count the tokens. Return None for any other kind of file: tiktoken's is also called tokenizer.model."""
    try:
        return sum(number == PIECE for number, _ in read_fields(data)) if data[:1] == b"\n" else None
    except ValueError:
        return None
