import base64
import secrets
import time

import httpx2
import jwt
import pytest

from ferrule.auth.client_metadata import ClientMetadataResolver
from tests.support.sign_in import ORIGIN, REDIRECT, Key, outcome

URL = "https://notes.example/client.json"
KEYS_URL = "https://keys.example/jwks.json"
INVALID_CLIENT = (401, "invalid_client")


class Web:
    """Stands in for DNS and for the client's hosts. Nothing connects anywhere."""

    def __init__(self):
        self.document = {"client_id": URL, "client_name": "Notes", "redirect_uris": [REDIRECT]}
        self.pages = {"notes.example": self.document}
        self.addresses = {}
        self.fetched = []
        self.resolver = ClientMetadataResolver(
            lookup=self._lookup, transport=httpx2.MockTransport(self._handle)
        )

    async def _lookup(self, host):
        return [self.addresses.get(host, "11.22.33.44")]

    def _handle(self, request):
        self.fetched.append(request.headers["host"])
        page = self.pages.get(request.headers["host"])
        return httpx2.Response(200 if page else 500, json=page, headers={"cache-control": "no-store"})


@pytest.fixture
def web():
    return Web()


def assertion(visitor, key, **changes):
    client = visitor.client_id
    claims = {
        "iss": client,
        "sub": client,
        "aud": ORIGIN,
        "exp": time.time() + 60,
        "jti": secrets.token_hex(8),
    }
    return {
        "client_assertion_type": "urn:ietf:params:oauth:client-assertion-type:jwt-bearer",
        "client_assertion": key.sign(claims | changes),
    }


def test_a_client_with_a_document_signs_in_and_outlasts_an_outage_of_its_host(start, web):
    visitor = start(replicas=2, client_resolver=web.resolver, dynamic_registration=False)
    visitor.client_id = URL
    assert "<strong>notes.example</strong>" in visitor.authorize().text
    tokens = visitor.sign_in()
    web.pages.clear()
    assert visitor.caller(visitor.refresh(tokens).json())["client_id"] == URL
    assert visitor.authorize().status_code == 503


def test_a_document_decides_where_its_client_may_be_sent(start, web):
    visitor = start(client_resolver=web.resolver)
    visitor.client_id = URL
    web.document["redirect_uris"] = [REDIRECT, "javascript:alert(1)", "http://notes.example/cb"]
    for uri in ("https://other.example/cb", *web.document["redirect_uris"][1:]):
        assert visitor.authorize(redirect_uri=uri).status_code == 400
    web.addresses["notes.example"] = "10.0.0.1"
    page = visitor.authorize()
    assert (page.status_code, "not at a public address" in page.text) == (400, True)


@pytest.mark.parametrize("place", ["jwks", "jwks_uri"])
@pytest.mark.parametrize("registered", [False, True])
def test_a_signed_assertion_works_once_on_any_replica(start, web, place, registered):
    visitor, key = start(replicas=2, client_resolver=web.resolver), Key()
    web.pages["keys.example"] = key.set
    metadata = {
        "token_endpoint_auth_method": "private_key_jwt",
        place: key.set if place == "jwks" else KEYS_URL,
    }
    if registered:
        assert visitor.register(**metadata).json()[place] == metadata[place]
    else:
        web.document |= metadata
        visitor.client_id = URL
    code, proof = visitor.code(), assertion(visitor, key)
    assert outcome(visitor.redeem(code)) == INVALID_CLIENT
    tokens = visitor.redeem(code, client_id=None, **proof).json()
    for _ in visitor.urls:
        assert "used before" in visitor.refresh(tokens, **proof).text
    assert outcome(visitor.post("revoke", token=tokens["refresh_token"])) == INVALID_CLIENT
    assert visitor.refresh(tokens, **assertion(visitor, key, aud=f"{ORIGIN}/oauth/token")).status_code == 200


def test_a_bad_assertion_is_refused(start):
    visitor, key = start(), Key()
    visitor.register(token_endpoint_auth_method="private_key_jwt", jwks=key.set)
    code, impostor, good = visitor.code(), Key(), assertion(visitor, key)
    impostor.id = key.id
    claims = jwt.decode(good["client_assertion"], options={"verify_signature": False})
    changes = [
        {"aud": "https://other.example"},
        {"aud": None},
        {"iss": "other"},
        {"sub": "other"},
        {"jti": None},
        {"exp": None},
        {"exp": [1]},
        {"exp": float("inf")},
        {"exp": time.time() - 120},
        {"exp": time.time() + 7200},
        {"nbf": time.time() + 600},
    ]
    for proof in [
        *(assertion(visitor, key, **change) for change in changes),
        assertion(visitor, impostor),
        good | {"client_assertion_type": "other"},
        good | {"client_assertion": "é.é.é"},
        good | {"client_assertion": jwt.encode(claims, None, "none")},
        good | {"client_assertion": jwt.encode(claims, key.set["keys"][0]["x"], "HS256")},
    ]:
        assert outcome(visitor.redeem(code, **proof)) == INVALID_CLIENT, proof
    assert visitor.redeem(code, **good).status_code == 200


def test_a_client_can_rotate_its_keys(start, web):
    visitor, old, new = start(client_resolver=web.resolver), Key(), Key()
    visitor.register(token_endpoint_auth_method="private_key_jwt", jwks_uri=KEYS_URL)
    web.pages["keys.example"] = old.set
    tokens = visitor.redeem(visitor.code(), **assertion(visitor, old)).json()
    web.pages["keys.example"] = new.set
    tokens = visitor.refresh(tokens, **assertion(visitor, new)).json()
    assert outcome(visitor.refresh(tokens, **assertion(visitor, old))) == INVALID_CLIENT


def test_keys_are_fetched_only_for_a_live_code_and_from_a_public_address(start, web):
    visitor, key = start(client_resolver=web.resolver), Key()
    web.pages["keys.example"] = key.set
    visitor.register(token_endpoint_auth_method="private_key_jwt", jwks_uri=KEYS_URL)
    assert outcome(visitor.redeem("guess", **assertion(visitor, key))) == (400, "invalid_grant")
    web.addresses["keys.example"] = "10.0.0.1"
    assert "not at a public address" in visitor.redeem(visitor.code(), **assertion(visitor, key)).text
    assert web.fetched == []


@pytest.mark.parametrize("method", [None, "client_secret_post", "client_secret_basic"])
def test_a_client_that_got_a_secret_must_send_it_in_the_header_or_the_form(start, method):
    visitor = start()
    secret, code = visitor.register(token_endpoint_auth_method=method).json()["client_secret"], visitor.code()
    assert outcome(visitor.redeem(code)) == outcome(visitor.redeem(code, client_secret="é")) == INVALID_CLIENT
    tokens = visitor.redeem(code, client_secret=secret).json()
    basic = {"authorization": "Basic " + base64.b64encode(f"{visitor.client_id}:{secret}".encode()).decode()}
    assert outcome(visitor.refresh(tokens, client_id="other", headers=basic)) == INVALID_CLIENT
    assert visitor.refresh(tokens, client_id=None, headers=basic).status_code == 200


def test_a_client_that_does_not_refresh_gets_no_refresh_token(start):
    visitor = start()
    visitor.register(grant_types=["authorization_code"])
    assert "refresh_token" not in visitor.sign_in()


def test_a_bad_registration_is_refused_with_its_cause(start):
    visitor = start()
    for uri in [
        "http://notes.example/cb",
        "http://localhost.other.example/cb",
        "https://notes.example/cb#x",
        "https://notes.example@other.example/",
        "https://notes.example\\.other.example/",
        "https://notes.example/" + "x" * 500,
        "javascript://x/%0aalert(1)",
        "editor://callback",
        "/relative",
    ]:
        assert outcome(visitor.register(redirect_uris=[uri])) == (400, "invalid_redirect_uri"), uri
    for change in [
        {"grant_types": ["client_credentials"]},
        {"client_name": 1},
        {"token_endpoint_auth_method": "private_key_jwt"},
        {"token_endpoint_auth_method": "private_key_jwt", "jwks": {"keys": [1]}},
        {"token_endpoint_auth_method": "private_key_jwt", "jwks_uri": "http://keys.example/k"},
        {"redirect_uris": [f"https://notes.example/{n:0400}" for n in range(10)]},
    ]:
        assert outcome(visitor.register(**change)) == (400, "invalid_client_metadata"), change
    for body in (b"", b"[]", b"[" * 9000, b'{"redirect_uris": null}'):
        assert visitor.send("POST", "register", content=body).status_code == 400
    assert visitor.send("POST", "register", content=b" " * 20_000).status_code == 413


def test_a_registration_keeps_its_usable_redirects_as_typed_and_ignores_blank_fields(start):
    uris = ["https://Notes.example", "editor://callback"]
    answer = start().register(redirect_uris=uris, logo_uri="", scope="anything", application_type="native")
    assert answer.json()["redirect_uris"] == uris[:1]


def test_an_apps_own_scheme_works_once_it_is_listed(start):
    visitor = start(redirect_schemes="Editor, com.example.notes")
    for uri in ("editor://notes.plugin/callback", "com.example.notes:/callback"):
        visitor.register(redirect_uris=[uri])
        assert "program on your device" in visitor.authorize(redirect_uri=uri).text
        assert visitor.come_back(redirect_uri=uri).headers["location"].startswith(uri + "?code=")


def test_turning_registration_off_also_ends_registered_clients(start):
    client_id, closed = start().register().json()["client_id"], start(dynamic_registration=False)
    assert "registration_endpoint" not in closed.send("GET", "/.well-known/oauth-authorization-server").json()
    assert closed.send("POST", "register", json={}).status_code == 404
    assert closed.authorize(client_id=client_id).status_code == 400


def test_cursor_signs_in_with_no_setting(start):
    visitor, uri = start(), "cursor://anysphere.cursor-mcp/oauth/callback"
    assert visitor.register(redirect_uris=[uri]).json()["redirect_uris"] == [uri]
    assert visitor.come_back(redirect_uri=uri).headers["location"].startswith(f"{uri}?code=")


def test_a_server_that_cannot_fetch_documents_says_why_and_can_offer_registration_alone(start, caplog):
    async def lookup(host):
        raise OSError("no name server")

    resolver, url = ClientMetadataResolver(lookup=lookup), "https://notes.example/client.json"
    assert start(client_resolver=resolver).authorize(client_id=url).status_code == 503
    assert all(words in caplog.text for words in (url, "no name server", "SIGN_IN_CLIENT_DOCUMENTS=false"))
    visitor = start(client_resolver=resolver, client_documents=False)
    metadata = visitor.send("GET", "/.well-known/oauth-authorization-server").json()
    assert (metadata["client_id_metadata_document_supported"], "registration_endpoint" in metadata) == (
        False,
        True,
    )
    assert visitor.authorize(client_id=url).status_code == 400
