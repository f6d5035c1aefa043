"""Serves a tool's large file. The link is the secret, as with a signed link to a bucket."""

from urllib.parse import quote

from starlette.responses import Response, StreamingResponse

from ferrule.console.visits import Visit
from ferrule.runs.files import FileStore


async def download(visit: Visit, files: FileStore) -> Response:
    """Always as an attachment of no known type, so that no browser shows it on our origin."""
    if (kept := await files.find("download", visit.request.path_params["file"].lower())) is None:
        raise visit.stop(
            404, "This file is gone", "The link has expired or is incomplete. Ask for the file again."
        )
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
