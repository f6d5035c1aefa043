"""The resolver always gets a look-up, and a transport or proxy, so nothing connects beyond loopback."""

import asyncio
import ipaddress
import json
import socket
import ssl
import time
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import httpx2
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from hypothesis import given
from hypothesis import strategies as st

from ferrule.auth.client_metadata import (
    ClientMetadataResolver,
    ClientMetadataUnavailable,
    InvalidClientMetadata,
    is_public_address,
)
from ferrule.auth.client_metadata.document import locate

pytestmark = pytest.mark.anyio

URL = "https://notes.example/client.json"
PUBLIC, PUBLIC_6 = "11.22.33.44", "2a11:2233::44"


def document(url=URL, **changes):
    fields = {
        "client_id": url,
        "client_name": "Notes",
        "redirect_uris": ["https://notes.example/cb"],
        **changes,
    }
    return json.dumps({name: value for name, value in fields.items() if value is not None}).encode()


class Web:
    def __init__(self, *addresses, answer=None, headers=None, **options):
        self.addresses = addresses or [PUBLIC]
        self.answer, self.headers = answer, headers
        self.lookups, self.requests = [], []
        transport = httpx2.MockTransport(self._handle)
        self.resolver = ClientMetadataResolver(lookup=self._lookup, transport=transport, **options)
        self.resolve = self.resolver.resolve

    async def _lookup(self, host):
        self.lookups.append(host)
        if isinstance(self.addresses, Exception):
            raise self.addresses
        return self.addresses

    async def _handle(self, request):
        self.requests.append(request)
        if self.answer:
            return await self.answer(request)
        url = f"https://{request.headers['host']}{request.url.raw_path.decode()}"
        return httpx2.Response(200, content=document(url), headers=self.headers)


def always(status=200, **response):
    async def answer(request):
        return httpx2.Response(status, **response)

    return answer


async def test_the_connection_goes_to_the_checked_address_under_the_hosts_name():
    web = Web()
    client = await web.resolve("https://notes.example:8443/a%2Fb?v=1")
    assert (client.client_name, client.redirect_uris) == ("Notes", ("https://notes.example/cb",))
    [request] = web.requests
    assert str(request.url) == f"https://{PUBLIC}:8443/a%2Fb?v=1"
    assert request.extensions["sni_hostname"] == "notes.example"
    assert web.lookups == ["notes.example"]


def write_certificate(host, path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string(f"CN={host}")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem) + private)


async def test_over_real_tls_the_certificate_must_be_the_hosts(tmp_path):
    async def respond(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(document()), document()))
        await reader.read()
        writer.transport.abort()

    async def to_loopback(request):
        request.url = request.url.copy_with(host="127.0.0.1", port=server.sockets[0].getsockname()[1])
        return await transport.handle_async_request(request)

    write_certificate("notes.example", pem := tmp_path / "host.pem")
    serving, trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    serving.load_cert_chain(pem)
    trusting.load_verify_locations(pem)
    no_reuse = httpx2.Limits(max_keepalive_connections=0)
    async with (
        await asyncio.start_server(respond, "127.0.0.1", ssl=serving) as server,
        httpx2.AsyncHTTPTransport(verify=trusting, limits=no_reuse) as transport,
    ):
        web = Web(answer=to_loopback, timeout=60)
        assert (await web.resolve(URL)).client_name == "Notes"
        with pytest.raises(ClientMetadataUnavailable):
            await web.resolve("https://other.example/client.json")


async def test_behind_a_proxy_the_document_comes_through_it_by_name(tmp_path, monkeypatch):
    async def proxy(reader, writer):
        """It answers inside the tunnel itself, and connects nowhere."""
        asked.append((await reader.readuntil(b"\r\n\r\n")).split()[:2])
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await writer.start_tls(serving)
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(document()), document()))
        await reader.read()
        writer.transport.abort()

    async def lookup(host):
        if host == "notes.example":
            raise socket.gaierror
        return ["127.0.0.1"]

    write_certificate("notes.example", pem := tmp_path / "host.pem")
    asked, serving = [], ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    serving.load_cert_chain(pem)
    async with await asyncio.start_server(proxy, "127.0.0.1") as server:
        monkeypatch.setenv("https_proxy", f"127.0.0.1:{server.sockets[0].getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "other.example")
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        resolver = ClientMetadataResolver(lookup=lookup, timeout=60)
        assert (await resolver.resolve(URL)).client_name == "Notes"
        with pytest.raises(InvalidClientMetadata, match="public address"):
            await resolver.resolve("https://inside.example/client.json")
    assert asked == [[b"CONNECT", b"notes.example:443"]]


async def test_the_next_address_is_tried_when_one_does_not_connect():
    async def answer(request):
        if request.url.host == PUBLIC_6:
            raise httpx2.ConnectError("no route")
        return httpx2.Response(200, content=document())

    web = Web(PUBLIC_6, PUBLIC, answer=answer)
    await web.resolve(URL)
    assert [request.url.host for request in web.requests] == [PUBLIC_6, PUBLIC]


SPECIAL = """
0.0.0.0 0.255.255.255 10.0.0.1 100.64.0.0 100.127.255.255 127.0.0.1 169.254.1.1 172.16.0.0 172.31.255.255
192.0.0.9 192.0.2.1 192.31.196.1 192.52.193.1 192.88.99.1 192.168.0.1 192.175.48.1 198.19.255.255
198.51.100.1 203.0.113.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 ::10.0.0.1 ::ffff:127.0.0.1
::ffff:11.22.33.44 ::ffff:0:10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 100::1 2001::1 2001:2::1 2001:10::1
2001:db8::1 2002:a00:1::1 2620:4f:8000::1 3fff::1 5f00::1 fc00::1 fdff::1 fe80::1 fe80::1%eth0 fec0::1
ff02::1 2a11::5efe:10.0.0.1 nonsense
"""


@pytest.mark.parametrize("address", SPECIAL.split())
async def test_one_special_use_address_among_a_hosts_refuses_it(address):
    web = Web(PUBLIC, address)
    with pytest.raises(InvalidClientMetadata, match="not at a public address"):
        await web.resolve(URL)
    with pytest.raises(InvalidClientMetadata, match="not at a public address"):
        await web.resolver.key_set(URL)
    assert web.requests == []


@pytest.mark.parametrize("address", ["100.63.255.255", "100.128.0.0", "172.32.0.0", "2001:200::1", PUBLIC_6])
def test_neighbours_of_special_blocks_are_public(address):
    assert is_public_address(address)


@given(st.ip_addresses())
def test_nothing_that_the_standard_library_calls_private_is_public(address):
    assert not is_public_address(str(address)) or (address.is_global and not address.is_multicast)


@given(st.ip_addresses(v=4), st.sampled_from(["::", "::ffff:0:0", "64:ff9b::"]))
def test_no_ipv4_address_inside_ipv6_is_public(address, prefix):
    assert not is_public_address(str(ipaddress.IPv6Address(prefix) + int(address)))


async def test_a_host_that_moves_to_a_private_address_is_checked_again():
    web = Web(headers={"cache-control": "no-store"})
    await web.resolve(URL)
    web.addresses = ["10.0.0.1"]
    with pytest.raises(InvalidClientMetadata):
        await web.resolve(URL)
    assert len(web.requests) == 1


@pytest.mark.parametrize(
    "url",
    [
        "http://notes.example/c",
        "https://notes.example",
        "https://notes.example/",
        "https://notes.example/c#",
        "https://user:pass@notes.example/c",
        "https://notes.example\\@other.example/c",
        "https://notes.example/a/../c",
        "https://notes.example/a/%2E%2e/c",
        "https://notes.example/./c",
        "https://notes.example:0/c",
        "https://notes.example:70000/c",
        "https://notes.example/c\n",
        "https://notes.example/c d",
        "https://notes.example/%zz",
        "https://n\u00f6tes.example/c",
        "https://localhost/c",
        "https://127.0.0.1/c",
        "https://0x7f.0x1/c",
        "https://2130706433/c",
        "https://[::1]/c",
        "https://notes.example/" + "c" * 1024,
    ],
)
async def test_a_loose_url_is_refused_before_any_look_up(url):
    web = Web()
    with pytest.raises(InvalidClientMetadata):
        await web.resolve(url)
    assert web.lookups == []


@given(st.text("ab.:/@\\?#%20[] ", max_size=8), st.text("ab.:/@\\?#%2e ", max_size=8))
def test_other_parsers_find_the_same_host_in_any_accepted_url(middle, end):
    url = f"https://a.example{middle}/c{end}"
    try:
        place = locate(url)
    except InvalidClientMetadata:
        return
    assert urlsplit(url).hostname == httpx2.URL(url).host == place.host


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (document(URL + "/"), "not the document's URL"),
        (document(client_name=None), "client_name"),
        (document(client_name=" "), "client_name"),
        (document(redirect_uris=[]), "redirect_uris"),
        (document(redirect_uris="https://notes.example/cb"), "redirect_uris"),
        (document(client_secret="s"), "secret"),
        (document(token_endpoint_auth_method="client_secret_basic"), "token_endpoint_auth_method"),
        (document(token_endpoint_auth_method="private_key_jwt"), "jwks"),
        (b"[]", "object"),
        (b"[" * 5000, "JSON"),
        (b"\xff", "JSON"),
        (document().ljust(5121), "larger than 5120"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_document_is_refused_and_not_cached(body, reason):
    web = Web(answer=always(content=body))
    with pytest.raises(InvalidClientMetadata, match=reason):
        await web.resolve(URL)
    web.answer = None
    assert (await web.resolve(URL)).client_id == URL


async def test_a_full_sized_document_with_a_byte_order_mark_and_unknown_fields_is_read():
    web = Web(answer=always(content=(b"\xef\xbb\xbf" + document(logo_uri="x")).ljust(5120)))
    assert (await web.resolve(URL)).model_extra == {"logo_uri": "x"}


async def test_an_endless_body_is_not_read_to_its_end():
    sent = []

    async def endless():
        while True:
            sent.append(1)
            yield b" " * 1024

    with pytest.raises(InvalidClientMetadata, match="larger"):
        await Web(answer=always(content=endless())).resolve(URL)
    assert len(sent) == 6


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (302, InvalidClientMetadata),
        (404, InvalidClientMetadata),
        (429, ClientMetadataUnavailable),
        (500, ClientMetadataUnavailable),
    ],
)
async def test_only_status_200_counts_and_no_redirect_is_followed(status, error):
    web = Web(answer=always(status, content=document(), headers={"location": URL + "2"}))
    with pytest.raises(error, match=str(status)):
        await web.resolve(URL)
    assert len(web.requests) == 1


async def test_a_silent_host_and_an_unknown_one_are_unavailable():
    web = Web(answer=lambda request: asyncio.Event().wait(), timeout=0.01)
    with pytest.raises(ClientMetadataUnavailable):
        await web.resolve(URL)
    web.addresses = OSError("no such host")
    with pytest.raises(ClientMetadataUnavailable):
        await web.resolve(URL)


@pytest.mark.parametrize(
    ("headers", "later", "fetches"),
    [
        ({}, 290, 1),
        ({}, 310, 2),
        ({"cache-control": "no-store"}, 0, 2),
        ({"cache-control": "public, Max-Age=1000"}, 900, 1),
        ({"cache-control": "max-age=1000", "age": "200"}, 900, 2),
        ({"cache-control": "max-age=999999"}, 3610, 2),
    ],
)
async def test_the_cache_follows_the_headers_within_its_limit(headers, later, fetches, monkeypatch):
    web, now = Web(headers=headers), time.monotonic
    await web.resolve(URL)
    monkeypatch.setattr(
        "ferrule.auth.client_metadata.resolver.time", type("Clock", (), {"monotonic": lambda: now() + later})
    )
    await web.resolve(URL)
    assert len(web.requests) == fetches


async def test_the_cache_forgets_the_least_recently_used():
    web = Web(cache_size=2)
    for name in "abacab":
        await web.resolve(f"https://notes.example/{name}")
    assert [request.url.path for request in web.requests] == ["/a", "/b", "/c", "/b"]


async def test_requests_for_one_document_share_a_fetch():
    web = Web()
    await asyncio.gather(*(web.resolve(URL) for _ in range(100)))
    assert len(web.requests) == 1


@pytest.mark.parametrize(("url", "limit"), [("https://notes.example/{}", 8), ("https://n{}.example/c", 64)])
async def test_fetches_beyond_the_limits_are_refused_at_once(url, limit):
    web = Web()
    results = await asyncio.gather(*(web.resolve(url.format(n)) for n in range(100)), return_exceptions=True)
    assert sum(isinstance(result, ClientMetadataUnavailable) for result in results) == 100 - limit
    assert len(web.requests) == limit
