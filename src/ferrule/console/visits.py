"""What every page needs of a request: who sent it, what they posted, and a way to answer."""

import asyncio
import contextlib
import dataclasses
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import UTC, datetime
from typing import Any

from starlette.datastructures import FormData, QueryParams
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message

from ferrule.caller import Caller
from ferrule.errors import StoreError
from ferrule.pages import Pages
from ferrule.runs import faults
from ferrule.runs.approvals import name_of
from ferrule.runs.links import Browsers

_ENVELOPE_BYTES = 8192
_SILENCE_SECONDS = 60


class Interruption(Exception):
    """The visit ends with this response, in place of the page."""

    def __init__(self, response: Response) -> None:
        self.response = response


@dataclasses.dataclass
class Visit:
    """One request for a page."""

    request: Request
    app_name: str
    browsers: Browsers | None
    max_form_bytes: int
    person: Caller | None = None
    """Set by `require_sign_in`."""

    @functools.cached_property
    def pages(self) -> Pages:
        """Only a signed-in visit has cookies and forms that depend on the origin."""
        return Pages("/".join(self.browsers.base_url.split("/")[:3]) if self.browsers else "")

    async def require_sign_in(self, path: str, *scopes: str) -> Caller:
        """The signed-in person, with or without `scopes`. Others are sent to sign in, and then to `path`."""
        if self.browsers is None:
            raise self.stop(
                404, "Sign-in is not set up", "This page needs a sign-in, and this server has none."
            )
        self.person = await self.browsers.caller(self.request, scopes)
        if self.person is None:
            raise Interruption(self.browsers.sign_in(path, scopes))
        return self.person

    async def form(self) -> QueryParams:
        """What was posted. A signed-in browser's form must have come from our own page."""
        form = QueryParams((await self._limited(self.max_form_bytes).body()).decode(errors="replace"))
        self._refuse_forged(form.get("form_token"))
        return form

    @contextlib.asynccontextmanager
    async def form_with_file(self, max_file_bytes: int) -> AsyncIterator[FormData]:
        """What was posted, with one file, which waits on disk until the block ends."""
        try:
            form = await self._limited(max_file_bytes, _ENVELOPE_BYTES).form(max_files=1, max_fields=8)
        except (HTTPException, MultiPartException, ValueError):
            raise self.stop(400, "Nothing was sent", "The form was damaged. Open the link again.") from None
        try:
            self._refuse_forged(form.get("form_token"))
            yield form
        finally:
            await form.close()

    def _limited(self, limit: int, margin: int = 0) -> Request:
        """The request, with a body that ends the visit once it is too long or too slow."""
        left, declared = limit + margin, self.request.headers.get("content-length", "")

        def too_large() -> Interruption:
            return self.stop(413, "That is too large", f"The limit is {limit:,} bytes. Nothing was sent.")

        async def receive() -> Message:
            nonlocal left
            try:
                message = await asyncio.wait_for(self.request.receive(), _SILENCE_SECONDS)
            except TimeoutError:
                raise self.stop(408, "Nothing was sent", "The connection stalled. Try again.") from None
            if (left := left - len(message.get("body", b""))) < 0:
                raise too_large()
            return message

        if declared.isdecimal() and int(declared[:30]) > left:
            raise too_large()
        return Request(self.request.scope, receive)

    def _refuse_forged(self, token: object) -> None:
        if self.person is not None and not self.pages.is_own_form(self.request, token):
            raise self.stop(
                403, "Nothing was sent", "The form did not come from this page. Open the link again."
            )

    def render(self, template: str, status: int = 200, **values: Any) -> Response:
        """A page, with the app's name and who is signed in."""
        shown = {
            "app": self.app_name,
            "person": self.person and name_of(self.person),
            "sign_out_url": self.browsers and self.browsers.sign_out_url,
            "moment": _moment,
        }
        return self.pages.render(self.request, template, status, **shown, **values)

    def stop(self, status: int, heading: str, text: str) -> Interruption:
        """An exception that shows a page with one message."""
        return Interruption(self.render("message.html", status, heading=heading, text=text))

    async def serve(self, page: Callable[["Visit"], Awaitable[Response]]) -> Response:
        """The page, or the one that stands in for it."""
        try:
            return await page(self)
        except Interruption as interruption:
            return interruption.response
        except ClientDisconnect:
            return Response(status_code=400)
        except StoreError as error:
            reference = faults.report("The store", error, with_traceback=False)
            text = f"The server cannot reach its records. Try again in a moment. Reference: {reference}."
            return self.stop(503, "Not available right now", text).response


def _moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M UTC")
