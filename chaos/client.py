"""One customer's order, through the balancer. The customer retries, repeats and changes their mind."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2

from tests.support.wire import ASKABLE, TASKS, Wire, messages

PATIENCE_SECONDS = 120
POLL_SECONDS = 0.5
FINISHED = ("completed", "failed", "cancelled")
KEYED = ("restock", "charge")


class Broken(Exception):
    """A promise was broken. The text starts with which."""


class Order:
    def __init__(self, number, dice):
        self.tool = dice.choices(["ship", "approve", "restock", "refund", "charge"], [3, 2, 1, 1, 1])[0]
        self.id = self._name = f"{self.tool}-{number}"
        self.retries = 0
        self.values = None
        """What the client was told that each step and question gave."""
        self.problem = None
        self._seconds = round(dice.uniform(0.1, 0.3), 3)
        self._cancel_after = dice.uniform(0, 1.2) if self.tool == "ship" and dice.random() < 0.1 else None
        self._task = self._question = self._outcome = None
        self._codes = itertools.count()

    def place(self, url, stop):
        self._attempt(
            url, stop, {"refund": self._confirm, "charge": self._charge}.get(self.tool, self._follow)
        )

    def audit(self, url, stop):
        """After all the faults, the outcome must be what it was."""
        if self._outcome:
            self._attempt(url, stop, self._ask_again)

    def _attempt(self, url, stop, action):
        if stop.is_set():
            return
        self._wire = Wire(url, capabilities={**ASKABLE, **TASKS})
        self._stop = stop
        self._deadline = time.monotonic() + PATIENCE_SECONDS
        try:
            action()
        except Broken as broken:
            self.problem = f"{broken} ({self.id})"
        finally:
            self._wire.http.close()
            self._wire = None

    def _pause(self):
        if time.monotonic() > self._deadline:
            # Without this, every later order would wait as long.
            self._stop.set()
            raise Broken(f"stuck: no end after {PATIENCE_SECONDS} s")
        if self._stop.wait(POLL_SECONDS):
            raise Broken("unfinished: the run was cut short")

    def _once(self, method, params):
        """The result, or None where a client should try again."""
        try:
            response = self._wire.post(method, params)
        except httpx2.TransportError:
            response = None
        if response is not None and response.status_code not in (502, 503, 504):
            if "html" in response.headers.get("content-type", "html") or not (
                replies := list(messages(response))
            ):
                raise Broken(f"refused: {method} gave {response.status_code} {response.text[:200]!r}")
            reply = replies[-1]
            if "result" in reply:
                return reply["result"]
            error = reply["error"]
            # Once its first steps have run, a call is not safe to repeat. This customer starts a new order.
            start_over = self.tool == "refund" and not self._question and "store is down" in error["message"]
            if not (start_over or (error.get("data") or {}).get("retryable")):
                raise Broken(
                    f"{'lost' if self._task or self._question else 'refused'}: {method} gave {reply}"
                )
        self.retries += 1
        self._pause()
        return None

    def _send(self, method, **params):
        while (result := self._once(method, params)) is None:
            pass
        return result

    def _call(self):
        return {"name": self.tool, "arguments": {"order": self.id, "seconds": self._seconds}}

    def _begin(self):
        if self.tool in KEYED:
            with ThreadPoolExecutor(2) as pool:
                first, second = pool.map(lambda _: self._send("tools/call", **self._call()), range(2))
            if first.get("taskId", first) != second.get("taskId", second):
                raise Broken(f"ran again: a call and its repeat gave {first} and {second}")
            return first
        # With no key nothing is promised for a call that was not acknowledged, so each try is a new order.
        while (result := self._once("tools/call", self._call())) is None:
            self.id = f"{self._name}.{self.retries}"
        return result

    def _answer(self, key, question):
        code = f"{self.id}/question {question}/{next(self._codes)}"
        return {key: {"action": "accept", "content": {"code": code}}}

    def _follow(self):
        self._task = self._begin()["taskId"]
        if self._cancel_after is not None:
            time.sleep(self._cancel_after)
            self._send("tasks/cancel", taskId=self._task)
        for delivery in range(2 if self.tool == "restock" else 0):
            code = f"{self.id}/question 1/{delivery}"
            self._send("tools/call", name="arrive", arguments={"order": self.id, "code": code})
            time.sleep(self._seconds * 5)
        keys = []
        while (task := self._send("tasks/get", taskId=self._task))["status"] not in FINISHED:
            for key in task.get("inputRequests", ()):
                if key in keys:
                    raise Broken("lost: a question was still open after its answer was acknowledged")
                keys.append(key)
                # Earlier questions are answered again first, and the new one twice.
                for question, answered in [*enumerate(keys, 1), (len(keys), key)]:
                    self._send(
                        "tasks/update", taskId=self._task, inputResponses=self._answer(answered, question)
                    )
            self._pause()
        self._outcome = task
        if task["status"] != "cancelled" or self._cancel_after is None:
            self._accept(task.get("result") or task)

    def _charge(self):
        self._outcome = self._begin()
        self._accept(self._outcome)

    def _confirm(self):
        self._question = self._begin()
        with ThreadPoolExecutor(2) as pool:
            first, second = pool.map(lambda _: self._reply(), range(2))
        if first != second:
            raise Broken(f"answer used twice: two confirmations gave {first} and {second}")
        self._outcome = first
        self._accept(first)

    def _reply(self):
        [key] = self._question["inputRequests"]
        state = self._question["requestState"]
        return self._send(
            "tools/call", **self._call(), requestState=state, inputResponses=self._answer(key, 1)
        )

    def _accept(self, result):
        if "structuredContent" not in result:
            raise Broken(f"lost: it ended as {result}")
        self.values = result["structuredContent"]

    def _ask_again(self):
        if self._task:
            self._send("tasks/cancel", taskId=self._task)
            now = self._send("tasks/get", taskId=self._task)
        else:
            now = self._reply() if self._question else self._begin()
        if now != self._outcome:
            raise Broken(f"changed: it ended as {self._outcome} and is now {now}")
