"""What a definition costs in a model's context."""

import json


def compact_size(value: object) -> int:
    """The bytes that a value takes as compact JSON."""
    return len(json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode(errors="replace"))


def tokens_in(size: int) -> int:
    """A rule of thumb, since each model counts in its own way."""
    return round(size / 4)
