"""Ferrule: write a tool once; it works for any client, on any replica, through any crash."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mcp_types import InputRequiredResult

    from ferrule.app import App
    from ferrule.caller import Caller
    from ferrule.catalog import Audio, Depends, File, Image, Link, Message, Result, View
    from ferrule.catalog.upload import Upload
    from ferrule.errors import Declined, DefinitionError, NotFound, ToolError
    from ferrule.module import Module
    from ferrule.runs.approvals import ApprovalRequest
    from ferrule.runs.context import Context, Next
    from ferrule.runs.retries import Step
    from ferrule.settings import Auth, SignIn
else:

    def __getattr__(name: str) -> object:
        """Import on first use: the SDK takes most of a second, which `ferrule --help` should not wait for."""
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(module), name)
        raise AttributeError(f"module 'ferrule' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


_HOMES = {
    "mcp_types": ("InputRequiredResult",),
    "ferrule.app": ("App",),
    "ferrule.caller": ("Caller",),
    "ferrule.runs.context": ("Context", "Next"),
    "ferrule.runs.approvals": ("ApprovalRequest",),
    "ferrule.runs.retries": ("Step",),
    "ferrule.catalog": ("Audio", "Depends", "File", "Image", "Link", "Message", "Result", "View"),
    "ferrule.module": ("Module",),
    "ferrule.catalog.upload": ("Upload",),
    "ferrule.errors": ("Declined", "DefinitionError", "NotFound", "ToolError"),
    "ferrule.settings": ("Auth", "SignIn"),
}

__all__ = [
    "App",
    "ApprovalRequest",
    "Audio",
    "Auth",
    "Caller",
    "Context",
    "Declined",
    "DefinitionError",
    "Depends",
    "File",
    "Image",
    "InputRequiredResult",
    "Link",
    "Message",
    "Module",
    "Next",
    "NotFound",
    "Result",
    "SignIn",
    "Step",
    "ToolError",
    "Upload",
    "View",
]
