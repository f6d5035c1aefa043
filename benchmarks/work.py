"""What clients ask for, and the answers that count."""

import asyncio
import json
import secrets
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.wire import ASKABLE, MODERN, TASKS, YES, Request, call, expect, request, text

POLL_SECONDS = 0.05
# litestar-mcp takes a nested argument only under the name `data`.
_SEARCH = {"text": "chisel", "data": {"tags": ["wood", "steel"], "max_price": 99.5}, "limit": 20}
_FOUND = [
    {"id": n, "title": f"chisel {n}", "price": 99.5 - n, "tags": ["wood", "steel"], "in_stock": n % 2 == 0}
    for n in range(20)
]


class Case(NamedTuple):
    request: Request
    is_right: Callable[[dict], bool]


def cases(version=MODERN):
    return {
        "add": Case(call("add", {"a": 20, "b": 22}, version=version), lambda result: text(result) == "42"),
        "search": Case(
            call("search", _SEARCH, version=version),
            lambda result: json.loads(text(result)) == {"records": _FOUND},
        ),
        "context": Case(call("price", {"amount": 40}, version=version), lambda result: text(result) == "42"),
        "step": Case(call("pay", {"amount": 40}, version=version), lambda result: text(result) == "42"),
        "list": Case(
            request("tools/list", version=version),
            lambda result: len({tool["name"] for tool in result["tools"] if tool["inputSchema"]}) == 50,
        ),
    }


def agreed(asked):
    return dict.fromkeys(asked["inputRequests"], YES)


async def confirm(connection):
    """Call a tool, be asked, and answer."""
    asked = await connection.result(call("confirm", capabilities=ASKABLE))
    expect(asked.get("resultType") == "input_required", asked)
    state = {"requestState": asked["requestState"]} if asked.get("requestState") else {}
    done = await connection.result(
        call("confirm", capabilities=ASKABLE, inputResponses=agreed(asked), **state)
    )
    expect(text(done) == "done", done)


async def get_task(connection, task_id):
    return await connection.result(request("tasks/get", {"taskId": task_id}, capabilities=TASKS))


async def settled(connection, handle):
    """Poll a task until it stops working. The pause doubles, so that polls do not crowd out a slow worker."""
    expect(handle.get("resultType") == "task", handle)
    pause = POLL_SECONDS
    while True:
        await asyncio.sleep(pause)
        if (state := await get_task(connection, handle["taskId"]))["status"] != "working":
            return state
        pause = min(2 * pause, 0.4)


async def task(connection):
    """Create a task and read its result."""
    token = secrets.token_hex(8)
    state = await settled(
        connection, await connection.result(call("noop", {"token": token}, capabilities=TASKS))
    )
    expect(state["status"] == "completed" and text(state["result"]) == token, state)
    return state
