"""Skills, and the server card."""

import base64
import hashlib

import httpx2
import pytest

from ferrule import App, Auth, Caller, DefinitionError
from ferrule.testing import Client, RequestError
from tests.support.http import Names


def write_skill(folder, name):
    (skill := folder / name).mkdir(parents=True)
    (skill / "SKILL.md").write_bytes(
        f"\ufeff---\r\nname: {name}\r\ndescription: About {name}.\r\n---\r\n".encode()
    )
    (skill / "a {b} é.bin").write_bytes(b"\0\xff")
    (skill / ".env").write_text("SECRET=1")
    return folder


@pytest.mark.parametrize("era", ["modern", "legacy"])
def test_a_caller_gets_the_skills_whose_scopes_they_hold_and_nothing_else(tmp_path, era):
    app = App("desk")
    app.skills(write_skill(tmp_path / "open", "hello"))
    app.skills(write_skill(tmp_path / "closed", "payroll"), scopes=["hr"])
    with Client(app, era=era, caller=Caller("ann", scopes=frozenset({"hr"}))) as ann:
        files = [file for skill in ann.request("skills/list")["skills"] for file in skill["resources"]]
        assert len(files) == 4
        for file in files:
            [read] = ann.read(file["uri"]).content
            data = read["text"].encode() if "text" in read else base64.b64decode(read["blob"])
            assert file["digest"] == f"sha256:{hashlib.sha256(data).hexdigest()}"

        bob = ann.as_caller(Caller("bob"))
        listed = bob.request("skills/list")
        assert listed.get("cacheScope", "private") == "private"
        assert "payroll" not in str([listed, bob.list_resources()])
        for method, uri in [
            ("skills/get", "skill://payroll/SKILL.md"),
            ("resources/read", "skill://payroll/SKILL.md"),
            ("resources/directory/read", "skill://payroll"),
            ("resources/read", "skill://hello/.env"),
            ("resources/read", "skill://hello/../../closed/payroll/SKILL.md"),
        ]:
            with pytest.raises(RequestError, match=r"Unknown|not found"):
                bob.request(method, {"uri": uri})


def test_a_link_out_of_the_folder_is_refused(tmp_path):
    folder = write_skill(tmp_path / "skills", "hello")
    (tmp_path / "secret").touch()
    (folder / "hello" / "notes").symlink_to(tmp_path / "secret")
    with pytest.raises(DefinitionError, match="notes is a symlink"):
        App("desk").skills(folder)


def test_an_ip_address_is_not_reversed_in_the_cards_name(serve):
    card = httpx2.get(f"{serve(App('desk'))}/server-card", trust_env=False).json()
    assert card["name"] == "127.0.0.1/desk"


def test_the_card_is_public_and_names_only_the_server(serve):
    app = App("Refund desk", version="1.2", description="x" * 200, instructions="secret")
    url = serve(app, auth=Auth(verifiers=[Names()]), resource_uri="https://mcp.example.com/mcp")
    with httpx2.Client(
        trust_env=False, headers={"host": "mcp.example.com", "origin": "https://a.test"}
    ) as web:
        got = web.get(f"{url}/server-card")
        assert (
            web.get(f"{url}/server-card", headers={"if-none-match": got.headers["etag"]}).status_code == 304
        )
        assert web.options(f"{url}/server-card").headers["access-control-allow-origin"] == "*"
    assert got.headers["content-type"] == "application/mcp-server-card+json"
    card = got.json()
    [remote] = card.pop("remotes")
    assert (remote["url"], remote["supportedProtocolVersions"][0]) == (
        "https://mcp.example.com/mcp",
        "2026-07-28",
    )
    assert card == {
        "$schema": "https://static.modelcontextprotocol.io/schemas/v1/server-card.schema.json",
        "name": "com.example.mcp/Refund-desk",
        "version": "1.2",
        "description": "x" * 99 + "…",
    }
