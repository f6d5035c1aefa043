"""Keeps a result that is too long for a model, and gives it a page at a time."""

import io
import json
from decimal import Decimal
from typing import Any

from pydantic_core import from_json, to_json

from ferrule.caller import owner_of
from ferrule.errors import StoreError
from ferrule.runs import faults, paging
from ferrule.runs.call import Call
from ferrule.runs.files import FileStore, NoRoom

BYTES_PER_TOKEN = 3
META_KEY = "ferrule/result"

_NOTICE_BYTES = 450
_LEAST_BYTES = 100


async def within_budget(result: dict[str, Any], call: Call, tokens: int, files: FileStore) -> dict[str, Any]:
    """The result itself if it fits. If not, a notice and the first part, with the blocks of other kinds."""
    budget = tokens * BYTES_PER_TOKEN
    texts = [text for block in result["content"] if (text := _text_of(block)) is not None]
    text, data = "\n".join(texts), result.get("structuredContent")
    if max(paging.size_of(text), paging.size_of(data)) <= budget:
        return result
    whole = _one_value(texts, data)
    meta: dict[str, Any] = {"bytes": (size := paging.size_of(whole))}
    shape = paging.shape_of(whole)[: max(budget // 8, 60)]
    about = (
        f"PARTIAL RESULT. The whole has {size:,} bytes, about {size // BYTES_PER_TOKEN:,} tokens: {shape}."
    )
    try:
        details = {"tool": call.entry.name, "scopes": sorted(call.entry.scopes), "budget": budget}
        kept = await files.keep("result", owner_of(call.caller), io.BytesIO(to_json(whole)), **details)
    except (StoreError, NoRoom) as error:
        reference = faults.report("Keeping a long result", error, with_traceback=False)
        notice = f"{about} The work was done, but only this part can be shown. Reference: {reference}."
        blocks = _blocks(notice, paging.part_of(whole, max(budget - _NOTICE_BYTES, _LEAST_BYTES))[0])
    else:
        about += " read_result pages, searches and selects from it."
        blocks, rest = page(kept.id, whole, budget, about)
        meta |= {"handle": kept.id, "next": rest}
    others = [block for block in result["content"] if _text_of(block) is None]
    unchanged = {key: part for key, part in result.items() if key != "structuredContent"}
    return {**unchanged, "content": blocks + others, "_meta": {**result.get("_meta", {}), META_KEY: meta}}


def page(
    handle: str, value: Any, budget: int, about: str, path: str = "", offset: int = 0, search: str = ""
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """A notice and a part, and the arguments that read what is left."""
    room = budget - len(about.encode()) - 100
    while True:
        part, rest = paging.part_of(value, max(room, _LEAST_BYTES), path, offset)
        following = [each._asdict() for each in rest]
        if search:
            # A match that was cut can be read whole at the path that it is listed under.
            more = offset + len(part) < len(value)
            following = [{"path": path, "search": search, "offset": offset + len(part)}] if more else []
        complete = [{"handle": handle, **arguments} for arguments in following]
        # The notice has the handle once, or it would fill a small budget.
        ways = " and then with ".join(to_json(each).decode() for each in complete[:1] + following[1:])
        notice = f"{about} " + (
            f"For the rest, call read_result with {ways}." if ways else "This is the end."
        )
        excess = len(notice.encode()) + paging.size_of(part) - budget
        if excess <= 0 or room <= _LEAST_BYTES:
            return _blocks(notice, part), complete
        room -= excess


def _blocks(notice: str, part: Any) -> list[dict[str, Any]]:
    return [
        {"type": "text", "text": text}
        for text in (notice, part if isinstance(part, str) else to_json(part).decode())
    ]


def _text_of(block: dict[str, Any]) -> str | None:
    text: str | None = block.get("resource", block).get("text")
    return text


def _one_value(texts: list[str], data: Any) -> Any:
    """A result's text is most often its structured value again: in one block, or in one for each item."""
    if data is None:
        text = "\n".join(texts)
        parsed = _parsed(text) if text.lstrip().startswith(("{", "[")) else text
        return parsed if parsed is text or _parses_without_loss(text) else text
    values = [_parsed(text) for text in texts]
    if _is_given_by(data, texts) or _is_given_by(data, values):
        return data
    others = [
        text
        for text, value in zip(texts, values, strict=True)
        if text and not (_is_given_by(data, text) or _is_given_by(data, value))
    ]
    return {"text": "\n".join(others), "data": data} if others else data


def _is_given_by(data: Any, value: Any) -> bool:
    return data in (value, {"result": value})


def _parsed(text: str) -> Any:
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError:
        return text


def _parses_without_loss(text: str) -> bool:
    """False for JSON that repeats a key, or has a number with more digits than a float holds."""

    def check_number(number: str) -> None:
        if (shortest := repr(float(number))) != number and Decimal(shortest) != Decimal(number):
            raise ValueError

    def check_keys(pairs: list[tuple[str, Any]]) -> None:
        if len(dict(pairs)) != len(pairs):
            raise ValueError

    try:
        json.loads(text, parse_float=check_number, object_pairs_hook=check_keys)
    except (ValueError, ArithmeticError):
        return False
    return True
