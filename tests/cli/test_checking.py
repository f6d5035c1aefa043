import json

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ferrule.cli.tool_checks import review
from tests.support import cli_shop
from tests.support.ports import steady_port
from tests.support.servers import in_thread

GOOD = {"name": "good", "description": "Fine.", "inputSchema": {"type": "object"}}
TOOL = '@app.tool(task="optional")\ndef add(a: int) -> int:\n    "Add."\n    return a\n'


def check(ferrule, *args, code=0):
    report = json.loads(ferrule("check", *args, "--json", code=code).stdout)
    assert report["ok"] == (code == 0)
    return report, {(found["level"], found["subject"]): found["message"] for found in report["findings"]}


def taking(**properties):
    return {"inputSchema": {"type": "object", "properties": properties}}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("change", "level", "words"),
    [
        ({"name": "two words"}, "error", "refuse its name"),
        ({"name": "n" * 65}, "error", "refuse its name"),
        ({"name": "a.b"}, "warning", "dot"),
        ({"name": "n" * 60}, "warning", "mcp__shop__nnn"),
        ({"description": " "}, "warning", "no description"),
        ({"inputSchema": {"type": "string"}}, "error", '"type": "object"'),
        ({"inputSchema": None}, "error", '"type": "object"'),
        ({"inputSchema": {"type": "object", "oneOf": [{}]}}, "error", "oneOf at the root"),
        (taking(größe={}), "error", "argument name"),
        (taking(a={"anyOf": [{"type": "array"}]}), "error", "inputSchema.a.anyOf is an array with no items"),
        (taking(a={"type": "int"}), "error", "not valid JSON Schema"),
        (taking(a={"$ref": "https://schemas.example/a"}), "error", "do not fetch"),
        (taking(a={"$ref": "#"}), "warning", "uses $ref"),
        (taking(a=nested(70)), "error", "more than 64 deep"),
        ({"outputSchema": {"required": True}}, "error", "outputSchema.required"),
    ],
)
def test_each_refusal_is_found(change, level, words):
    [finding] = review("shop", [{**GOOD, **change}])
    assert finding.level == level
    assert words in finding.message


def test_keywords_as_argument_names_or_defaults_are_not_faults():
    tool = {**GOOD, **taking(anyOf={"type": "object", "default": {"type": "array", "$ref": "x"}}, items={})}
    assert list(review("shop", [tool])) == []


def test_a_crowded_catalogue_is_found():
    tools = [{**GOOD, "name": f"t{number}"} for number in range(128)]
    assert list(review("shop", tools)) == []
    crowded = review("shop", [*tools, {**GOOD, "name": "t5", "description": "x" * 100_000}])
    assert [finding.message[:22] for finding in crowded] == [
        "Some clients take at m",
        "They fill over 25,000 ",
        "It is listed 2 times. ",
    ]


def test_a_sound_app_passes(ferrule, write_app):
    file = write_app(TOOL)
    report, found = check(ferrule, file, "--strict")
    assert {subject for _, subject in found} == {"2026 clients", "2025 clients", "catalogue", "store", "auth"}
    assert found["ok", "store"] == "It answers."
    listed = json.loads(ferrule("list", file, "--json").stdout)["tools"]
    assert report["catalog"]["toolBytes"] == len(json.dumps(listed, separators=(",", ":")))
    assert ferrule("check", file).stdout.endswith("0 errors, 0 warnings.\n")


def test_a_hidden_tool_is_reviewed_and_strict_fails_on_a_warning(ferrule, write_app):
    file = write_app("@app.tool(visible=lambda caller: False, scopes=['a'])\ndef secret(): ...\n")
    _, found = check(ferrule, file)
    assert {("warning", "tool secret"), ("warning", "auth")} <= found.keys()
    check(ferrule, file, "--strict", code=1)


@pytest.mark.parametrize(("era", "left_out"), [("modern", "2025 clients"), ("legacy", "2026 clients")])
def test_an_era_that_is_not_served_is_a_warning(ferrule, write_app, era, left_out):
    _, found = check(ferrule, write_app(TOOL, f"protocol_era={era!r}"))
    assert [subject for level, subject in found if level != "ok"] == [left_out]


def test_a_store_and_a_provider_that_do_not_answer_are_errors(ferrule, write_app, tmp_path, monkeypatch):
    (tmp_path / "junk.db").write_text("not a database" * 100)
    monkeypatch.setenv("MCP_STORE_URL", "sqlite:///junk.db")
    monkeypatch.setenv("AUTH_SERVER_URL", f"http://127.0.0.1:{steady_port()}")
    _, found = check(ferrule, write_app(TOOL), code=1)
    assert [subject for level, subject in found if level == "error"] == ["store", "auth"]


def test_no_store_is_made_for_an_app_that_needs_none(ferrule, write_app, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    check(ferrule, write_app("@app.tool\ndef ping(): 'Ping.'\n"))
    assert not list(tmp_path.rglob("*.db"))


def test_a_url_is_asked_whether_it_is_ready(ferrule, serve, tmp_path):
    assert ("ok", "readiness") in check(ferrule, serve(cli_shop.app))[1]
    (tmp_path / "junk.db").write_text("not a database" * 100)
    damaged = serve(cli_shop.app, store_url=f"sqlite:///{tmp_path / 'junk.db'}")
    assert ("error", "readiness") in check(ferrule, damaged, code=1)[1]


def test_a_list_that_the_official_client_refuses_is_still_reviewed(ferrule):
    async def endpoint(request):
        message = await request.json()
        about = {"name": "old", "version": "1"}
        results = {
            "initialize": {
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {}},
                "serverInfo": about,
            },
            "tools/list": {"tools": [GOOD, {**GOOD, "name": "bad", "inputSchema": {"anyOf": [{}]}}]},
        }
        if message["method"] not in results:
            return Response(status_code=400 if "id" in message else 202)
        return JSONResponse({"jsonrpc": "2.0", "id": message["id"], "result": results[message["method"]]})

    with in_thread(lambda port: Starlette(routes=[Route("/mcp", endpoint, methods=["POST"])])) as origin:
        report, found = check(ferrule, f"{origin}/mcp", code=1)
    assert report["catalog"]["tools"] == 2
    assert [subject for level, subject in found if level == "error"] == ["2025 clients", "tool bad"]


PORTED = """
import typing
import ferrule as f
from ferrule import Context as Ctx

Alias = typing.Annotated[Context, "the call"]

async def tell(text, context):
    await context.info(text)  # ctx.log("info", message)

@app.tool
async def restock(item: str, ctx: Context) -> str:
    "Restock."
    await ctx.error("no")  # ctx.log("error", message)
    await tell(item.upper(), ctx)
    async def inner():
        await ctx.report_progress(1, 2)  # ctx.progress(done, total, message)
    sorted([], key=lambda ctx: ctx.anything)
    if hasattr(ctx, "session"):
        ctx.session.send()
    return f"{ctx.state} {ctx.arguments} {ctx.caller} {ctx.tenant}"

@app.middleware
async def tag(c: "Ctx", next):
    c.tenant = c.calller  # Did you mean caller?
    return await next()

def helpers(a: f.Context | None, b: Alias, others: list[Context], ctx: dict):
    a.elicit  # ctx.ask(Model, message)
    b.zzz  # It has: approval, arguments,
    others.append(ctx.items)
"""


def test_a_member_that_context_lacks_is_found_with_its_line_and_what_to_write(ferrule, write_app):
    file = write_app(PORTED)
    _, found = check(ferrule, file, code=1)
    errors = {subject: message for (level, subject), message in found.items() if level == "error"}
    lines = enumerate(file.read_text().splitlines(), 1)
    expected = {f"{file}:{number}": line.partition("  # ")[2] for number, line in lines if "  # " in line}
    assert errors.keys() == expected.keys()
    assert all(advice in errors[place] for place, advice in expected.items())


TIMED = """
import asyncio
from asyncio import timeout as within

@app.tool(durable=True)
async def follow(ctx: Context) -> None:
    "Follow."
    async with asyncio.timeout(60):
        await ctx.step("quick", print)
        await ctx.wait_for("parcel", str)  # timeout=
    await asyncio.wait_for(ctx.confirm("Sure?"), 60)  # ctx.sleep
    async with within(60):
        await ctx.sample("Sum it up")  # ctx.sleep
    await ctx.wait_for("parcel", str, timeout=60)
"""


def test_a_timer_around_a_wait_is_found_with_its_line(ferrule, write_app):
    file = write_app(TIMED)
    _, found = check(ferrule, file)
    warnings = {subject: message for (_, subject), message in found.items() if "timer" in message}
    lines = enumerate(file.read_text().splitlines(), 1)
    expected = {f"{file}:{number}": line.partition("  # ")[2] for number, line in lines if "  # " in line}
    assert warnings.keys() == expected.keys()
    assert all(advice in warnings[place] for place, advice in expected.items())


def test_context_is_checked_in_a_file_that_the_app_imports(ferrule, write_app, tmp_path):
    source = "from ferrule import Context\r\n\r\ndef note(ctx: Context):\r\n    ctx.warning('é')\r\n"
    (tmp_path / "ported_notes.py").write_bytes(source.encode("utf-8-sig"))
    _, found = check(ferrule, write_app(f"import ported_notes\n{TOOL}"), code=1)
    assert 'ctx.log("warning"' in found["error", f"{tmp_path / 'ported_notes.py'}:4"]


def test_a_server_that_would_not_start_without_auth_is_an_error(ferrule, write_app):
    _, found = check(ferrule, write_app(TOOL, "transport='http', host='192.0.2.1'"), code=1)
    assert "OAUTH_REQUIRED=false" in found["error", "auth"]


def test_a_server_that_is_down_or_left_out_is_a_finding(ferrule, tmp_path):
    file = tmp_path / "mcp.json"
    file.write_text(json.dumps({"mcpServers": {"gone": {"command": "no-such-program"}, "empty": {}}}))
    report, _ = check(ferrule, str(file), "--strict", code=1)
    left_out, down = [found["message"] for found in report["findings"] if found["subject"] == "loading"]
    assert "'empty' is left out" in left_out
    assert "'gone' is not available" in down
