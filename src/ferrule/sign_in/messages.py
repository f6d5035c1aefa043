"""Reading an OAuth request, and refusing one."""

import re
from urllib.parse import parse_qsl

MAX_REQUEST_BYTES = 16 * 1024
NO_STORE = {"cache-control": "no-store", "pragma": "no-cache"}


class OAuthError(Exception):
    """An OAuth error. The description is safe to show to anyone."""

    def __init__(self, error: str, description: str, status: int = 400) -> None:
        super().__init__(description)
        self.error = error
        # The characters that RFC 6749 allows.
        self.description = re.sub(r"[^ !#-\[\]-~]", "?", description)
        self.status = status


def unavailable(description: str) -> OAuthError:
    return OAuthError("temporarily_unavailable", description, 503)


class Parameters(dict[str, str]):
    """A query or a form. An empty value counts as absent, and a repeated name is refused."""

    def __init__(self, encoded: bytes) -> None:
        if len(encoded) > MAX_REQUEST_BYTES:
            raise OAuthError("invalid_request", f"The request is larger than {MAX_REQUEST_BYTES} bytes.")
        try:
            pairs = parse_qsl(encoded.decode(), errors="strict")
        except ValueError:
            raise OAuthError("invalid_request", "The request is not URL-encoded UTF-8.") from None
        for name, value in pairs:
            # RFC 8707 lets `resource` repeat, but this server has only one.
            if name in self and (name, value) != ("resource", self[name]):
                error = "invalid_target" if name == "resource" else "invalid_request"
                raise OAuthError(error, f"The parameter {name[:40]} is given more than once.")
            self[name] = value

    def __missing__(self, name: str) -> str:
        raise OAuthError("invalid_request", f"The parameter {name} is missing.")
