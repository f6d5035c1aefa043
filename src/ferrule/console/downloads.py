"""Serves a tool's large file to its caller. Where no browser can sign in, the link is the secret."""

from typing import TYPE_CHECKING
from urllib.parse import quote

from starlette.responses import Response, StreamingResponse

from ferrule.auth.refusal import Refusal
from ferrule.caller import ANONYMOUS, Caller, owner_of
from ferrule.console.visits import Interruption, Visit
from ferrule.runs.files import FileStore
from ferrule.runs.links import Links

if TYPE_CHECKING:
    from ferrule.auth.guard import Guard


async def download(visit: Visit, files: FileStore, links: Links, guard: "Guard | None") -> Response:
    """Always as an attachment of no known type, so that no browser shows it on our origin."""
    kept = await files.find("download", visit.request.path_params["file"].lower())
    if kept is None:
        raise visit.stop(
            404, "This file is gone", "The link has expired or is incomplete. Ask for the file again."
        )
    if guard is not None and visit.browsers is not None and kept.owner != ANONYMOUS:
        caller = await _token_holder(visit, guard) or await visit.require_sign_in(
            links.path("files", kept.id)
        )
        if owner_of(caller) != kept.owner:
            raise visit.stop(404, "This link does not work", "It is meant for another account.")
    headers = {
        "content-type": "application/octet-stream",
        "content-length": str(kept.size),
        "content-disposition": f"attachment; filename*=UTF-8''{quote(kept.details['name'], safe='')}",
        "content-security-policy": "default-src 'none'; sandbox",
        "x-content-type-options": "nosniff",
        "cache-control": "no-store",
    }
    if visit.request.method == "HEAD":
        return Response(headers=headers)
    return StreamingResponse(files.read(kept.id, kept.size), headers=headers)


async def _token_holder(visit: Visit, guard: "Guard") -> Caller | None:
    scheme, _, token = visit.request.headers.get("authorization", "").partition(" ")
    try:
        return await guard.authenticate(token.strip()) if scheme.lower() == "bearer" else None
    except Refusal as refusal:
        raise Interruption(guard.response(refusal, None, {})) from None
