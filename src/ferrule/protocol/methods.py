"""The one table of the methods that Ferrule serves. No other code decides anything by a method's name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import mcp_types as types
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import BaseModel

FIRST_WITH_TASKS = "2025-11-25"


@dataclass(frozen=True, slots=True)
class MethodInfo:
    """What the transports, auth and telemetry need to know of a method."""

    params: type[BaseModel] = types.RequestParams
    """The model in which an extension is given the parameters."""
    era: Literal["modern", "legacy", "both"] = "both"
    since: str = ""
    """The first revision that has the method, where the SDK does not check that."""
    target: Literal["tool", "prompt", "resource", "completion", "task", "subscription"] | None = None
    """What the parameters refer to. The request needs the scopes of that."""
    name: str | None = None
    """The parameter that names the target."""
    cacheable: str | None = None
    """For a list, the key of its entries in the result. Its bytes may be replayed."""
    emits: Literal["never", "handler", "always"] = "never"
    """Whether messages may precede the result. `handler` means only if the author's handler sends some."""
    stream: bool = False
    """Whether the request stays open until one side ends it. It then takes no slot among the calls."""
    handshake: bool = False
    needs_token: bool = True
    """On stdio. HTTP checks the token before it reads the method."""

    def exists_in(self, version: str) -> bool:
        """Whether this revision has the method."""
        era = "modern" if version in MODERN_PROTOCOL_VERSIONS else "legacy"
        return self.era in (era, "both") and version >= self.since


_PAGE = types.PaginatedRequestParams

METHODS: Mapping[str, MethodInfo] = {
    "initialize": MethodInfo(era="legacy", handshake=True, needs_token=False),
    "ping": MethodInfo(era="legacy", needs_token=False),
    "server/discover": MethodInfo(era="modern"),
    "tools/list": MethodInfo(_PAGE, cacheable="tools"),
    "prompts/list": MethodInfo(_PAGE, cacheable="prompts"),
    "resources/list": MethodInfo(_PAGE, cacheable="resources"),
    "resources/templates/list": MethodInfo(_PAGE, cacheable="resourceTemplates"),
    "tools/call": MethodInfo(types.CallToolRequestParams, target="tool", name="name", emits="handler"),
    "prompts/get": MethodInfo(types.GetPromptRequestParams, target="prompt", name="name", emits="handler"),
    "resources/read": MethodInfo(
        types.ReadResourceRequestParams, target="resource", name="uri", emits="handler"
    ),
    "completion/complete": MethodInfo(types.CompleteRequestParams, target="completion", name="ref"),
    "subscriptions/listen": MethodInfo(
        types.SubscriptionsListenRequestParams, "modern", target="subscription", emits="always", stream=True
    ),
    "resources/subscribe": MethodInfo(types.SubscribeRequestParams, "legacy", target="resource", name="uri"),
    "resources/unsubscribe": MethodInfo(types.UnsubscribeRequestParams, "legacy", needs_token=False),
    "logging/setLevel": MethodInfo(types.SetLevelRequestParams, "legacy", needs_token=False),
    "tasks/get": MethodInfo(since=FIRST_WITH_TASKS, target="task", name="taskId"),
    "tasks/cancel": MethodInfo(since=FIRST_WITH_TASKS, target="task", name="taskId"),
    "tasks/update": MethodInfo(era="modern", target="task", name="taskId"),
    "tasks/result": MethodInfo(
        era="legacy", since=FIRST_WITH_TASKS, target="task", name="taskId", emits="always"
    ),
    "tasks/list": MethodInfo(_PAGE, "legacy", since=FIRST_WITH_TASKS),
}

_OTHER = MethodInfo()


def method_info(method: object) -> MethodInfo:
    """The row of a method. An extension's method, or an unknown one, gets the defaults."""
    return METHODS.get(method, _OTHER) if isinstance(method, str) else _OTHER
