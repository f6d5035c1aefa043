"""An HTML page that a host shows in place of a result (MCP Apps)."""

import functools
import inspect
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args

from ferrule.catalog.content import Wire, without_none
from ferrule.errors import DefinitionError

UI_EXTENSION = "io.modelcontextprotocol/ui"
VIEW_MIME_TYPE = "text/html;profile=mcp-app"

Permission = Literal["camera", "microphone", "geolocation", "clipboardWrite"]
DisplayMode = Literal["inline", "fullscreen", "pip"]

_ORIGIN = re.compile(r"(https?|wss?)://(\*\.)?[A-Za-z0-9.-]+(:\d+)?")
# Our script goes before all of the page's own, yet after these, or the browser would ignore them.
_OPENING = re.compile(
    r"""(?:\s|<!--.*?-->|<(?:!doctype|html|head|meta\s+charset)\b(?:[^>"']|"[^"]*"|'[^']*')*>)*""",
    re.IGNORECASE | re.DOTALL,
)


class View:
    """An HTML file and what the host should let it do. A relative path starts beside the calling file.

    Args:
        connect: Origins that the page may fetch from or open a WebSocket to.
        assets: Origins of its scripts, styles, images, fonts and media.
        frames: Origins that it may put in an iframe.
        base_uris: Origins that its `<base>` element may name.
        display_modes: How the host may show it, the preferred one first. By default, inline.
        permissions: Browser features that it asks for.
        border: Whether the host should draw a frame around it.
        domain: An origin of its own, in the form that the host prescribes.
        visibility: Who may call the tool: the model, the server's views, or both.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        connect: Iterable[str] = (),
        assets: Iterable[str] = (),
        frames: Iterable[str] = (),
        base_uris: Iterable[str] = (),
        display_modes: Iterable[DisplayMode] = (),
        permissions: Iterable[Permission] = (),
        border: bool = True,
        domain: str | None = None,
        visibility: Iterable[Literal["model", "app"]] = ("model", "app"),
    ) -> None:
        self.path = (_calling_folder() / path).resolve()
        self._subject = f"view {os.fspath(path)!r}"
        try:
            self._read()
        except (OSError, UnicodeDecodeError) as error:
            fix = "Give an HTML file in UTF-8; a relative path starts beside the file that declares it"
            raise DefinitionError(self._subject, f"it cannot be read ({error})", fix) from None
        self._visibility = self._checked_choices("visibility", visibility, ("model", "app"))
        wanted = self._checked_choices("permissions", permissions, get_args(Permission))
        origins = {"connect": self._origins(connect), "resource": self._origins(assets)}
        origins |= without_none(frame=self._origins(frames) or None)
        modes = self._checked_choices("display_modes", display_modes, get_args(DisplayMode))
        self._display_modes = modes or ["inline"]
        ui = without_none(
            csp={f"{use}Domains": found for use, found in origins.items()}
            | without_none(baseUriDomains=self._origins(base_uris) or None),
            availableDisplayModes=modes or None,
            preferredDisplayMode=modes[0] if modes else None,
            permissions={name: {} for name in wanted} or None,
            prefersBorder=border,
            domain=domain,
        )
        self.meta: Wire = {
            "ui": ui,
            "openai/widgetCSP": {f"{use}_domains": found for use, found in origins.items()},
            "openai/widgetPrefersBorder": border,
            **({"openai/widgetDomain": domain} if domain else {}),
        }

    def linked(self, uri: str, meta: Mapping[str, Any]) -> Wire:
        """The `_meta` of what this view shows, with the author's own keys on top."""
        ui = {"resourceUri": uri, "visibility": self._visibility, **meta.get("ui", {})}
        return {
            "openai/outputTemplate": uri,
            "openai/widgetAccessible": "app" in ui["visibility"],
            "openai/visibility": "public" if "model" in ui["visibility"] else "private",
            **meta,
            "ui": ui,
        }

    def html(self, contents: list[Wire] | None) -> str:
        """The page with our script in it. The file is read each time, so an edit shows at once."""
        page = self._read()
        opening = _OPENING.match(page)
        cut = opening.end() if opening else 0
        doctype = "" if "<!doctype" in page[:cut].lower() else "<!doctype html>"
        # With "<" escaped, no data can end the script element.
        data = json.dumps([contents, self._display_modes]).replace("<", "\\u003c")
        script = f"<script>((embedded, displayModes) => {{\n{_script()}}})(...{data});</script>"
        return f"{doctype}{page[:cut]}{script}{page[cut:]}"

    def _read(self) -> str:
        return self.path.read_text(encoding="utf-8-sig")

    def _checked_choices(self, option: str, given: Iterable[str], known: tuple[str, ...]) -> list[str]:
        found = [given] if isinstance(given, str) else list(given)
        for word in found:
            if word not in known:
                raise DefinitionError(
                    self._subject, f"{option} has {word!r}", f"Choose from {', '.join(known)}"
                )
        return found

    def _origins(self, given: Iterable[str]) -> list[str]:
        found = [origin.strip().rstrip("/") for origin in ([given] if isinstance(given, str) else given)]
        for origin in found:
            if not _ORIGIN.fullmatch(origin):
                fix = "Write a scheme and a host, as in https://api.example.com or https://*.example.com"
                raise DefinitionError(self._subject, f"{origin!r} is not an origin", fix)
        return found


ViewOption = View | str | os.PathLike[str] | None


def view_of(option: ViewOption) -> View | None:
    """The `view` option as a `View`."""
    return option if option is None or isinstance(option, View) else View(option)


def _calling_folder() -> Path:
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    file = frame.f_globals.get("__file__") if frame else None
    return Path(file).parent if file else Path.cwd()


@functools.cache
def _script() -> str:
    return Path(__file__).with_name("view.js").read_text(encoding="utf-8")
