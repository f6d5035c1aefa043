"""Change notifications: `subscriptions/listen`, and the 2025 shapes on sessions and stdio."""

import asyncio
import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Mapping
from typing import Any

from mcp import MCPError
from mcp.shared.subscriptions import SUBSCRIPTION_ID_META_KEY
from mcp_types import INVALID_PARAMS, INVALID_REQUEST, METHOD_NOT_FOUND

from ferrule.caller import Caller
from ferrule.errors import StoreError
from ferrule.protocol.lists import Lists
from ferrule.protocol.request import ClientRequest, Session
from ferrule.protocol.task_methods import TaskMethods
from ferrule.runs import faults
from ferrule.runs.access import Access
from ferrule.runs.faults import needs_tasks, resource_not_found
from ferrule.runs.subscriptions import Listener
from ferrule.runs.task_record import load_call
from ferrule.runs.tasks.service import TaskService
from ferrule.settings import Settings
from ferrule.store import FINISHED, Event, Task
from ferrule.store.events import EventBus, resource_event

logger = logging.getLogger("ferrule.subscriptions")

_LISTS = ("tools", "prompts", "resources")
_READ_AGAIN_SECONDS = 1


@dataclasses.dataclass
class Subscriptions:
    """The open listen streams and 2025 sessions, and the handlers that make them."""

    access: Access
    settings: Settings
    events: EventBus
    lists: Lists
    tasks: TaskService
    task_methods: TaskMethods
    closing: asyncio.Event
    sessions: dict[str, Session] = dataclasses.field(default_factory=dict)
    open: set[Listener] = dataclasses.field(default_factory=set)

    def session_version(self, key: str) -> str | None:
        """The revision that a session agreed on."""
        return session.version if (session := self.sessions.get(key)) else None

    def close(self) -> None:
        """End every listen stream."""
        for listener in self.open:
            listener.close()

    async def listen(self, request: ClientRequest) -> dict[str, Any]:
        """Handle `subscriptions/listen`. It returns when the server ends the stream."""
        caller = request.caller
        if len(self.open) >= (limit := self.settings.subscription_max_streams):
            raise faults.limit_reached(
                f"This server has {limit} open streams (MCP_SUBSCRIPTION_MAX_STREAMS)."
            )
        meta = {SUBSCRIPTION_ID_META_KEY: request.context.request_id}
        lifetime = asyncio.timeout(
            None if caller is None or not caller.expires_at else caller.expires_at - time.time()
        )
        listener = Listener(self.events, lambda: _drop(lifetime))
        self.open.add(listener)
        try:
            async with lifetime:
                accepted = await self._accept(request, caller, listener)
                await request.notify(
                    "notifications/subscriptions/acknowledged", {"_meta": meta, "notifications": accepted}
                )
                if listener.topics and not self.closing.is_set():
                    await self._forward(request, listener, meta)
        except TimeoutError:
            if not lifetime.expired():
                raise
        finally:
            listener.close()
            self.open.discard(listener)
        return {"_meta": meta}

    async def serve_session(self, request: ClientRequest) -> None:
        """Runs from `notifications/initialized` until the SDK ends the session, which cancels it."""
        key = request.session_key
        if key is None or key in self.sessions:
            return
        # A session cannot be dropped from here, so one that stalls loses only its notifications.
        listener = Listener(self.events, lambda: logger.warning("A session reads too slowly to be notified"))
        self.sessions[key] = Session(listener, request.version)
        try:
            if self.lists.changing:
                with contextlib.suppress(StoreError):
                    await self.events.connect()
                for kind in _LISTS:
                    listener.add(Event("list", kind), kind)
            await self._forward(request, listener, None)
            await asyncio.Event().wait()
        finally:
            listener.close()
            del self.sessions[key]

    async def subscribe(self, request: ClientRequest) -> dict[str, Any]:
        """Handle `resources/subscribe`."""
        uri, caller, session = request.params["uri"], request.caller, _session(request)
        if (found := self.access.resource(uri, caller)) is None:
            raise resource_not_found(uri, modern=False)
        self.access.authorize(found[0], caller)
        if not found[0].subscribable:
            raise MCPError(INVALID_PARAMS, "This resource sends no updates.", {"uri": uri})
        topic, topics = resource_event(uri), session.listener.topics
        self._check_topics(len(topics) + (topic not in topics))
        await self.events.connect()
        _subscribe(request, session, topic, uri, caller)
        await found[0].subscribed(uri, session.listener.subscriber(topic), caller)
        return {}

    async def unsubscribe(self, request: ClientRequest) -> dict[str, Any]:
        """Handle `resources/unsubscribe`."""
        session, topic = _session(request), resource_event(request.params["uri"])
        session.listener.discard(topic)
        session.expiries.pop(topic, None)
        return {}

    async def set_level(self, request: ClientRequest) -> dict[str, Any]:
        """Handle `logging/setLevel`."""
        if session := request.session:
            session.log_level = request.params["level"]
        return {}

    async def adopt(self, request: ClientRequest, task: Task) -> None:
        """Have the session that made a task told of its changes."""
        if (session := request.session) is None:
            return
        session.task_ids[task.id] = None
        if len(session.task_ids) > self.settings.max_tasks_per_caller:
            del session.task_ids[next(iter(session.task_ids))]
        if len(session.listener.topics) < self.settings.subscription_max_topics:
            with contextlib.suppress(StoreError):
                await self.events.connect()
            _subscribe(request, session, Event("task", task.id), task.id, load_call(task.request).caller)
            session.listener.push(Event("task", task.id))

    async def _accept(
        self, request: ClientRequest, caller: Caller | None, listener: Listener
    ) -> dict[str, Any]:
        wanted, access = request.params["notifications"], self.access
        uris, task_ids = wanted.get("resourceSubscriptions") or [], wanted.get("taskIds") or []
        if not isinstance(task_ids, list) or not all(isinstance(task_id, str) for task_id in task_ids):
            raise MCPError(INVALID_PARAMS, "taskIds must be a list of strings.")
        if task_ids and not request.follows_tasks:
            raise needs_tasks("Task notifications are for clients that follow tasks.")
        self._check_topics(len(uris) + len(task_ids))
        accepted: dict[str, Any] = {}
        topics: dict[Event, str] = {}
        for kind in _LISTS:
            if self.lists.changing and wanted.get(f"{kind}ListChanged"):
                accepted[f"{kind}ListChanged"] = True
                topics[Event("list", kind)] = kind
        for uri in dict.fromkeys(uris):
            if (found := access.resource(uri, caller)) and found[0].subscribable:
                access.authorize(found[0], caller)
                accepted.setdefault("resourceSubscriptions", []).append(uri)
                topics[resource_event(uri)] = uri
        for task_id in dict.fromkeys(task_ids) if access.summary.task_tools else ():
            if (task := await self.tasks.find(task_id, caller)) and self.tasks.may_see(task, caller):
                accepted.setdefault("taskIds", []).append(task_id)
                topics[Event("task", task_id)] = task_id
        if topics:
            await self.events.connect()
        for topic, name in topics.items():
            listener.add(topic, name)
            if topic.kind == "task":
                listener.push(topic)
            elif topic.kind == "resource" and (found := access.resource(name, caller)):
                await found[0].subscribed(name, listener.subscriber(topic), caller)
        return accepted

    async def _forward(
        self, request: ClientRequest, listener: Listener, meta: Mapping[str, Any] | None
    ) -> None:
        sent: dict[str, object] = {}
        while event := await listener.next():
            if (session := request.session) and session.expiries.get(event, math.inf) < time.time():
                listener.discard(event)
                del session.expiries[event]
                continue
            name = listener.topics[event]
            params: dict[str, Any] | None
            if event.kind == "list":
                method, params = f"notifications/{name}/list_changed", {}
            elif event.kind == "resource":
                method, params = "notifications/resources/updated", {"uri": name}
            else:
                method = "notifications/tasks" if request.modern else "notifications/tasks/status"
                if (params := await self._task_change(request, listener, event, sent)) is None:
                    continue
            if meta:
                params["_meta"] = {**params.get("_meta", {}), **meta}
            await request.notify(method, params or None)

    async def _task_change(
        self, request: ClientRequest, listener: Listener, event: Event, sent: dict[str, object]
    ) -> dict[str, Any] | None:
        try:
            task = await (await self.tasks.store()).get_task(event.key)
        except StoreError:
            await asyncio.sleep(_READ_AGAIN_SECONDS)
            listener.push(event)
            return None
        if task is None or task.status in FINISHED:
            listener.discard(event)
            sent.pop(event.key, None)
            if session := request.session:
                session.expiries.pop(event, None)
        else:
            # A 2025 client learns of the first state from the handle, which may not have left yet.
            if sent.get(task.id, None if request.modern else 0) == task.revision:
                return None
            sent[task.id] = task.revision
        if task is None:
            return None
        return self.task_methods.detailed(task) if request.modern else self.task_methods.for_2025(task)

    def _check_topics(self, count: int) -> None:
        if count > (limit := self.settings.subscription_max_topics):
            problem = (
                f"One subscription takes at most {limit} resources and tasks (MCP_SUBSCRIPTION_MAX_TOPICS)."
            )
            raise MCPError(INVALID_PARAMS, problem)


def _subscribe(
    request: ClientRequest, session: Session, topic: Event, name: str, caller: Caller | None
) -> None:
    session.listener.add(topic, name)
    # On HTTP the stream ends with its token, and the client opens another with a new one.
    if request.http is None and caller is not None and caller.expires_at is not None:
        session.expiries[topic] = caller.expires_at


def _drop(lifetime: asyncio.Timeout) -> None:
    logger.warning("Dropped a listener that reads too slowly")
    if not lifetime.expired():
        lifetime.reschedule(0)


def _session(request: ClientRequest) -> Session:
    if request.session_key is None:
        problem = "Subscribing needs a session: use subscriptions/listen, or a server in era legacy."
        raise MCPError(METHOD_NOT_FOUND, problem)
    if (session := request.session) is None:
        raise MCPError(INVALID_REQUEST, "Send notifications/initialized first.")
    return session
