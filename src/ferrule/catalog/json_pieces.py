"""Writes a large result a piece at a time, since `to_json` holds two whole copies at its peak."""

from collections.abc import Iterator
from typing import Any

from pydantic_core import to_json

PIECE = 256 * 1024
"""Characters of a long string."""
_ITEMS = 256
_DEPTH = 6


def is_large(value: Any) -> bool:
    """Whether it is a long string, or a result with one in a block. A large value has its text in a block."""
    if type(value) is not dict:
        return type(value) is str and len(value) > PIECE
    blocks = value.get("content") or value.get("contents")
    for block in blocks if type(blocks) is list else ():
        for part in block.values() if type(block) is dict else ():
            if type(part) is str and len(part) > PIECE:
                return True
    return False


def pieces(value: Any, *, ensure_ascii: bool = False) -> Iterator[bytes]:
    """The JSON of JSON values. It lets go of each part once that is written, and changes none."""

    def dump(part: Any) -> bytes:
        return to_json(part, ensure_ascii=ensure_ascii, inf_nan_mode="null")

    # Last first. Bytes are ready to go out, and each other part comes with its depth.
    pending: list[Any] = [(value, 0)]
    while pending:
        if type(value := pending.pop()) is bytes:
            yield value
            continue
        value, depth = value
        if type(value) is str and len(value) > PIECE:
            yield b'"'
            for start in range(0, len(value), PIECE):
                yield dump(value[start : start + PIECE])[1:-1]
            yield b'"'
        elif type(value) is list and len(value) > _ITEMS:
            for start in range(0, len(value), _ITEMS):
                yield (b"," if start else b"[") + dump(value[start : start + _ITEMS])[1:-1]
            yield b"]"
        elif type(value) in (dict, list) and 0 < len(value) <= _ITEMS and depth < _DEPTH:
            pending += reversed(_opened(value, depth + 1, ensure_ascii))
        else:
            yield dump(value)


def _opened(container: Any, depth: int, ensure_ascii: bool) -> list[Any]:
    is_list = type(container) is list
    parts: list[Any] = []
    for key, item in enumerate(container) if is_list else container.items():
        name = b"" if is_list else to_json({key: 0}, ensure_ascii=ensure_ascii)[1:-2]
        parts += ((b"," if parts else b"[" if is_list else b"{") + name, (item, depth))
    return [*parts, b"]" if is_list else b"}"]
