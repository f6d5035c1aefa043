"""One run on one store: a wave of orders for each fault, then the audit."""

import contextlib
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from chaos.checks import check
from chaos.client import Order
from chaos.faults import Faults
from chaos.fleet import Fleet
from chaos.ledger import Ledger
from tests.support.postgres import cluster

CLIENTS = 64


class Size(NamedTuple):
    orders: int
    kills: int
    freezes: int


FULL = Size(orders=2000, kills=20, freezes=5)
# Three orders in four are tasks. With the crash, the failover and three restarts, that is 1,000 faults.
LONG = Size(orders=134_000, kills=895, freezes=100)
SHORT = Size(orders=140, kills=1, freezes=2)


def run(store, size, seed, folder, *, lease_check):
    """Print the figures, and return the broken promises."""
    dice = random.Random(seed)
    orders = [Order(number, dice) for number in range(size.orders)]
    ledger = Ledger(folder / "ledger.jsonl")
    stop = threading.Event()
    began = time.monotonic()
    with contextlib.ExitStack() as stack:
        postgres = stack.enter_context(cluster()) if store == "postgres" else None
        standby = postgres and stack.enter_context(postgres.standby())
        url = f"sqlite:///{folder / 'store.db'}"
        if postgres:
            url = postgres.url_at(f"{postgres.port},127.0.0.1:{standby.port}")
        environment = {
            # The audit at the end repeats the first confirmations.
            "MCP_REQUEST_STATE_TTL_SECONDS": "86400",
            "CHAOS_LEDGER": str(ledger.path),
            "MCP_STORE_URL": url if lease_check else "",
            "CHAOS_UNFENCED_STORE_URL": "" if lease_check else url,
        }
        clients = stack.enter_context(ThreadPoolExecutor(CLIENTS))
        fleet = stack.enter_context(Fleet(folder, environment).running())
        stack.callback(stop.set)

        faults = Faults(fleet, postgres, standby, ledger, dice)
        plan = faults.plan(size.kills, size.freezes)
        placed = []
        for number, (name, strike) in enumerate(plan):
            wave = [clients.submit(order.place, fleet.url, stop) for order in orders[number :: len(plan)]]
            # Only a future that may still raise is kept.
            placed = [future for future in placed if not future.done() or future.exception()] + wave
            # Earlier orders are still under way, so many of them meet more than one fault.
            first = wave[len(wave) // 4]
            while not (first.running() or first.done()):
                time.sleep(0.02)
            if stop.is_set():
                break
            print(f"{store}: {time.monotonic() - began:4.0f} s  {number + 1}/{len(plan)} {name}", flush=True)
            strike()
        for future in placed:
            future.result()
        for start in range(0, len(orders), 1000):
            list(clients.map(lambda order: order.audit(fleet.url, stop), orders[start : start + 1000]))

    found = check(ledger.read(), {order.id: order.values for order in orders if order.values})
    problems = [*found.problems, *faults.problems, *(order.problem for order in orders if order.problem)]
    if not found.cut_off:
        problems.append("no evidence: no fault cut a step off")
    tools = Counter(order.tool for order in orders)
    figures = {
        "tasks": tools["ship"] + tools["approve"] + tools["restock"],
        "confirmed calls": tools["refund"],
        "repeated calls": tools["restock"] + tools["charge"],
        "faults": len(plan),
        "faults that found no step running": faults.missed,
        "steps recorded": found.steps,
        "steps cut off and repeated": found.cut_off,
        "steps begun on waking and discarded": found.started_on_waking,
        "requests retried": sum(order.retries for order in orders),
        "seconds": round(time.monotonic() - began),
        "broken promises": len(problems),
    }
    print("".join(f"{store}: {value:6}  {name}\n" for name, value in figures.items()), end="")
    return problems
