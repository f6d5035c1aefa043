"""A provider that can be told to misbehave, and a client with a browser that takes turns among replicas."""

import asyncio
import base64
import hashlib
import html
import itertools
import re
import secrets
import time
from http.cookies import SimpleCookie
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import httpx2
import jwt
from cryptography.hazmat.primitives.asymmetric import ec
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tests.support.wire import Wire

ORIGIN = "https://desk.example"
"""The public address. Only its name is used, in the Host header: requests go to replicas on loopback."""
REDIRECT = "http://127.0.0.1:7000/done"
SECRET = "a secret: with + and %20"
ADA = {"sub": "ada", "email": "ada@example.com", "email_verified": True, "groups": ["finance"]}
BOB = {"sub": "bob", "email": "bob@example.com", "email_verified": True, "groups": ["sales"]}


def s256(text):
    return base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")


def query(url):
    return dict(parse_qsl(urlsplit(url).query))


def given(values):
    return {name: value for name, value in values.items() if value is not None}


class Key:
    def __init__(self):
        self.private = ec.generate_private_key(ec.SECP256R1())
        self.id = secrets.token_hex(4)
        public = jwt.algorithms.ECAlgorithm.to_jwk(self.private.public_key(), as_dict=True)
        self.set = {"keys": [{**public, "kid": self.id}]}

    def sign(self, claims):
        return jwt.encode(given(claims), self.private, "ES256", {"kid": self.id})


class FakeProvider:
    def __init__(self):
        self.origin = self.issuer = None
        self.key = Key()
        self.sign = lambda claims: self.key.sign(claims)
        self.metadata = {}
        self.user_info = None
        self.down = set()
        self.issued = []
        self.methods = []
        self._codes = {}
        self.accounts = {}
        """By subject, the claims at a refresh, if they have changed. None for an account that is disabled."""
        self.refresh_tokens = None
        """Set it to {} to issue them. Each works once."""
        self.wrong_secret = "invalid_client"
        self.expires_in = 3600
        self.id_token_at_refresh = True
        self.requests = []
        self.latest = None

    def asgi(self, port):
        self.origin = self.issuer = f"http://127.0.0.1:{port}"
        return Starlette(routes=[Route("/{path:path}", self._answer, methods=["GET", "POST"])])

    def approve(self, url, user):
        """Sign the user in, and return where the browser goes next."""
        asked, code = query(url), secrets.token_hex(8)
        assert url.startswith(f"{self.origin}/authorize?")
        self._codes[code] = asked, user
        return (
            asked["redirect_uri"]
            + "?"
            + urlencode({"code": code, "state": asked["state"], "iss": self.issuer})
        )

    async def _answer(self, request):
        name = request.url.path.rpartition("/")[2]
        self.requests.append(name)
        if name in self.down:
            return Response(status_code=502)
        if name == "token":
            form = dict(await request.form())
            await asyncio.sleep(0.2 if "refresh_token" in form else 0)  # Time for refreshes to race.
            return self._token(form, request.headers.get("authorization"))
        if name == "userinfo":
            known = request.headers["authorization"].removeprefix("Bearer ") in self.issued
            return JSONResponse(self.user_info, 200 if known else 401)
        metadata = {
            "issuer": self.issuer,
            "authorization_endpoint": f"{self.origin}/authorize",
            "token_endpoint": f"{self.origin}/token",
            "jwks_uri": f"{self.origin}/keys",
            "userinfo_endpoint": self.user_info and f"{self.origin}/userinfo",
            "authorization_response_iss_parameter_supported": True,
        }
        return JSONResponse({"openid-configuration": metadata | self.metadata, "keys": self.key.set}[name])

    def _token(self, form, authorization):
        self.methods.append("basic" if authorization else "post")
        client = [form.get("client_id"), form.get("client_secret")]
        if authorization:
            client = [unquote(part) for part in base64.b64decode(authorization[6:]).decode().split(":")]
        if client != ["desk", SECRET]:
            return JSONResponse({"error": self.wrong_secret}, 401)
        if "refresh_token" in form:
            user = self.refresh_tokens.pop(form["refresh_token"], None)
            if not (user := user and self.accounts.get(user["sub"], user)):
                return JSONResponse({"error": "invalid_grant"}, 400)
            return self._issue(user, {} if self.id_token_at_refresh else None)
        asked, user = self._codes.pop(form["code"], ({}, None))
        if not user or asked["code_challenge"] != s256(form["code_verifier"]):
            return JSONResponse({"error": "invalid_grant"}, 400)
        return self._issue(user, {"nonce": asked["nonce"]})

    def _issue(self, user, id_token):
        tokens = {"access_token": secrets.token_hex(16)}
        if id_token is not None:
            claims = {"iss": self.issuer, "aud": "desk", "exp": time.time() + 60, **id_token, **user}
            tokens["id_token"] = self.sign(claims)
        if self.refresh_tokens is not None:
            tokens["refresh_token"] = secrets.token_hex(16)
            self.refresh_tokens[tokens["refresh_token"]] = user
        self.issued += filter(None, tokens.values())
        self.latest = tokens["access_token"]
        return JSONResponse(tokens | {"expires_in": self.expires_in})


class Visitor:
    """Each method is one step of signing in, and runs any earlier steps that it is not given."""

    def __init__(self, provider, urls, base=""):
        self.provider, self.urls, self.base = provider, urls, base
        self.http = httpx2.Client(trust_env=False, verify=False, timeout=60)
        self.cookies = {}
        self.client_id = None
        self.verifier = secrets.token_urlsafe(40)
        self._turns = itertools.cycle(urls)

    def send(self, method, url, headers=None, **options):
        target = url.removeprefix(ORIGIN) if url.startswith((ORIGIN, "/")) else f"{self.base}/oauth/{url}"
        cookie = "; ".join(f"{name}={value}" for name, value in self.cookies.items())
        headers = {"host": "desk.example", "cookie": cookie, **(headers or {})}
        replica = urlsplit(next(self._turns)).netloc
        response = self.http.request(method, f"http://{replica}{target}", headers=headers, **options)
        for line in response.headers.get_list("set-cookie"):
            for name, morsel in SimpleCookie(line).items():
                self.cookies[name] = morsel.coded_value
                if morsel["max-age"] == "0":
                    del self.cookies[name]
        return response

    def register(self, **metadata):
        defaults = {"client_name": "Notes", "redirect_uris": [REDIRECT], "token_endpoint_auth_method": "none"}
        response = self.send("POST", "register", json=given(defaults | metadata))
        self.client_id = response.json().get("client_id")
        return response

    def authorize(self, **changes):
        if self.client_id is None:
            self.register()
        parameters = {
            "response_type": "code",
            "client_id": self.client_id,
            "redirect_uri": REDIRECT,
            "code_challenge": s256(self.verifier),
            "code_challenge_method": "S256",
            "state": "a b&c=é",
            "resource": f"{ORIGIN}{self.base}/mcp",
        }
        return self.send("GET", "authorize", params=given(parameters | changes))

    def decide(self, page=None, decision="allow", headers=None):
        page = page or self.authorize()
        assert page.status_code == 200, page.text
        ticket = re.search(r'name="ticket" value="(.*?)"', page.text)[1]
        headers = {"origin": ORIGIN, **(headers or {})}
        return self.send("POST", "consent", headers, data={"ticket": ticket, "decision": decision})

    def callback_url(self, user=ADA, **changes):
        return self.provider.approve(self.decide(self.authorize(**changes)).headers["location"], user)

    def come_back(self, user=ADA, **changes):
        return self.send("GET", self.callback_url(user, **changes))

    def code(self, user=ADA, **changes):
        response = self.come_back(user, **changes)
        assert response.status_code == 303, response.text
        return query(response.headers["location"])["code"]

    def post(self, endpoint, headers=None, **form):
        return self.send("POST", endpoint, headers, data=given({"client_id": self.client_id, **form}))

    def redeem(self, code, **changes):
        form = {"code": code, "code_verifier": self.verifier, "redirect_uri": REDIRECT, **changes}
        return self.post("token", grant_type="authorization_code", **form)

    def sign_in(self, user=ADA, **changes):
        response = self.redeem(self.code(user, **changes))
        assert response.status_code == 200, response.text
        return response.json()

    def refresh(self, tokens, **changes):
        return self.post(
            "token", grant_type="refresh_token", refresh_token=tokens["refresh_token"], **changes
        )

    def wire(self, tokens, url=None, **options):
        headers = {"host": "desk.example", "authorization": f"Bearer {tokens['access_token']}"}
        return Wire(url or next(self._turns), headers=headers, **options)

    def call(self, tokens, tool="whoami", url=None):
        wire = self.wire(tokens, url)
        with wire.http:
            return wire.post("tools/call", {"name": tool, "arguments": {}}, {"accept": "application/json"})

    def text(self, tokens, tool):
        return self.call(tokens, tool).json()["result"]["content"][0]["text"]

    def caller(self, tokens):
        return self.call(tokens).json()["result"]["structuredContent"]


def audit_trail(caplog, event):
    return [r.audit for r in caplog.records if r.name == "ferrule.audit" and r.audit["event"] == event]


def outcome(response):
    return response.status_code, response.json().get("error")


def way_back(page):
    """The parameters of the link on a failure page, or None if it has no link."""
    link = re.search(r'href="(.*?)"', page.text)
    return link and query(html.unescape(link[1]))
