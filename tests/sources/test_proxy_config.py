"""`Module.from_config` and `ferrule run mcp.json`, on files as clients and people write them."""

import json
import subprocess
import sys

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mcp import Client as OfficialClient
from mcp import StdioServerParameters

from ferrule import App, DefinitionError
from ferrule.sources.mcp.config import read_servers
from ferrule.testing import Client, RequestError
from tests.sources import upstream
from tests.support.needs import NODE_DIR, node, program
from tests.support.wire import eventually

EVERYTHING = NODE_DIR / "node_modules" / "@modelcontextprotocol" / "server-everything" / "dist" / "index.js"


def saved(path, document, encoding="utf-8"):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes((document if isinstance(document, str) else json.dumps(document)).encode(encoding))
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "shape", ['{"mcpServers": %s}', '{"servers": %s}', '{"mcp": {"servers": %s}, "a": 1}']
)
def test_each_clients_shape_gives_the_same_servers(tmp_path, shape, encoding):
    servers = """{ // Ours.\r
      "files": {"type": "stdio", "command": "npx", "args": ["-y", 3], "env": {"PORT": 80, "NO": null},},\r
      /* Theirs. */ "My docs": {"url": " https://example.com//mcp ", "headers": {"A": "b "}},\r
      "off": {"command": "x", "disabled": true},\r
    }"""
    (files, first), (docs, second) = read_servers(saved(tmp_path / "mcp.json", shape % servers, encoding))
    assert (first, files.command, files.env) == ("files_", ["npx", "-y", "3"], {"PORT": "80"})
    assert (second, docs.url, docs.headers) == ("My_docs_", "https://example.com//mcp", {"A": "b"})


def test_variables_and_env_files(tmp_path, monkeypatch):
    monkeypatch.setenv("SET", "${userHome}")
    monkeypatch.setenv("API_KEY", "typed")
    saved(tmp_path / ".env", "FROM_FILE=file\r\n", "utf-8-sig")
    saved(tmp_path / "child.env", "A=1\nB=2\n")
    args = [
        "${SET}",
        "${env:SET}",
        "${UNSET:-else}",
        "${input:api-key}",
        "${input:mode}",
        "${FROM_FILE}",
        "$SET",
    ]
    entry = {"command": "run-it  --now 'a b'", "args": args, "envFile": "${workspaceFolder}${/}child.env"}
    document = {"inputs": [{"id": "mode", "default": "fast"}], "servers": {"a": entry | {"env": {"B": "3"}}}}
    [(server, prefix)] = read_servers(saved(tmp_path / ".vscode" / "mcp.json", document))
    assert server.command[:3] == ["run-it", "--now", "a b"]
    assert server.command[3:] == ["${userHome}", "${userHome}", "else", "typed", "fast", "file", "$SET"]
    assert (server.env, server.cwd, prefix) == ({"A": "1", "B": "3"}, str(tmp_path), "")


def test_a_flaw_costs_only_its_server_and_the_file_never_starts_itself(tmp_path, caplog):
    servers = {
        "good": {"command": "x"},
        "keyless": {"url": "https://example.com", "headers": {"Authorization": "Bearer ${env:NO_SUCH_KEY}"}},
        "empty": {},
        "wide": {"command": "x", "envFile": str(saved(tmp_path / "wide.env", "A=1", "utf-16"))},
        "quoted": {"command": "x", "disabled": "true"},
        "unlisted": {"command": "x", "disabledTools": "die"},
        "itself": {"command": "ferrule", "args": ["run", "./mcp.json"]},
    }
    [(server, prefix)] = read_servers(saved(tmp_path / "mcp.json", {"mcpServers": servers}))
    assert (server.name, prefix) == ("good", "good_")
    assert "'keyless' is left out: it needs the environment variable NO_SUCH_KEY" in caplog.text
    assert "wide.env looks like UTF-16" in caplog.text


@pytest.mark.parametrize(
    ("content", "complaint"),
    [("", "names no server"), ('{\n"servers": {]', "line 2"), ('{"servers": {"a": {"url": "a.b"}}}', "URL")],
)
def test_a_file_with_nothing_to_serve_says_why(tmp_path, content, complaint):
    with pytest.raises(DefinitionError, match=complaint):
        App.from_config(saved(tmp_path / "mcp.json", content))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text("a /${}:-'~\0", max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("id"), inner),
    max_leaves=4,
)
FIELDS = st.sampled_from(["command", "args", "env", "cwd", "envFile", "url", "headers", "disabled"])


@settings(max_examples=200)
@given(entry=st.dictionaries(FIELDS, VALUES) | VALUES, inputs=VALUES)
def test_no_entry_costs_another_its_place(tmp_path, entry, inputs):
    document = {"inputs": inputs, "servers": {"good": {"command": "x"}, "other": entry}}
    assert read_servers(saved(tmp_path / "mcp.json", document))[0][0].name == "good"


@pytest.mark.anyio
async def test_the_command_serves_a_file_on_stdio(tmp_path):
    child = {"command": sys.executable, "args": [upstream.__file__], "env": {"LEDGER": "ledger"}}
    file = saved(
        tmp_path / "mcp.json", {"mcpServers": {"up": child, "missing": {"command": "no-such-program"}}}
    )
    words = ["-m", "ferrule", "run", str(file)]
    command = StdioServerParameters(command=sys.executable, args=words, env={"MCP_STORE_URL": "memory://"})
    async with OfficialClient(command) as client:
        while "up_who" not in [tool.name for tool in (await client.session.list_tools()).tools]:
            pass
        pid = (await client.call_tool("up_who")).structured_content["pid"]
    eventually(lambda: not psutil.pid_exists(pid))


def test_a_child_ends_when_the_proxy_is_killed(tmp_path, spawn, connect):
    child = {"command": sys.executable, "args": [upstream.__file__], "env": {"LEDGER": "ledger"}}
    proxy = spawn(saved(tmp_path / "mcp.json", {"mcpServers": {"up": child}}))
    wire = connect(proxy.url)
    eventually(lambda: wire.result("tools/list")["tools"])
    process = psutil.Process(wire.call("who")["structuredContent"]["pid"])
    proxy.kill()
    eventually(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize("era", ["modern", "legacy"])
def test_published_servers(tmp_path, era):
    subprocess.run([program("git"), "init", "-q", tmp_path], check=True)
    servers = {
        "all": {"command": node(), "args": [str(EVERYTHING), "stdio"]},
        "git": {"command": sys.executable, "args": ["-m", "mcp_server_git", "--repository", str(tmp_path)]},
    }
    with Client(App.from_config(saved(tmp_path / "mcp.json", {"mcpServers": servers})), era=era) as client:
        wanted = {"git_git_status", "all_trigger-elicitation-request"}
        eventually(lambda: wanted <= {tool["name"] for tool in client.list_tools()})
        assert "mcp.json" in client.call("git_git_status", {"repo_path": str(tmp_path)}).text
        assert "42" in client.call("all_get-sum", {"a": 20, "b": 22}).text
        assert "temperature" in client.call("all_get-structured-content", {"location": "Chicago"}).value
        assert (
            len(client.call("all_trigger-long-running-operation", {"duration": 0.2, "steps": 2}).progress)
            == 2
        )
        assert "Ada" in client.call("all_trigger-elicitation-request", answers=[{"name": "Ada"}]).text
        assert "Paris" in client.call("all_trigger-sampling-request", {"prompt": "?"}, answers=["Paris"]).text
        assert "Resource 7" in client.read("demo://resource/dynamic/text/7").text
        assert "Oslo" in client.prompt("all_args-prompt", {"city": "Oslo"}).text
        if era == "modern":
            assert "bees" in client.call("all_simulate-research-query", {"topic": "bees"}).text


def test_tools_that_the_file_turns_off_are_neither_listed_nor_callable(tmp_path):
    child = {"command": sys.executable, "args": [upstream.__file__], "env": {"LEDGER": "ledger"}}
    child |= {"includeTools": ["add", "who", "die"], "disabledTools": ["Die"], "excludeTools": ["who"]}
    with Client(App.from_config(saved(tmp_path / "mcp.json", {"mcpServers": {"up": child}}))) as client:
        eventually(client.list_tools)
        assert {"add", "who", "die", "greet"} & {tool["name"] for tool in client.list_tools()} == {"add"}
        with pytest.raises(RequestError, match="who"):
            client.call("who")


def test_lists_have_the_files_order_whichever_server_starts_first(tmp_path):
    child = {"command": sys.executable, "env": {"LEDGER": "ledger"}, "includeTools": ["add"]}
    held = (
        "import os, runpy, time\nwhile not os.path.exists('go'): time.sleep(0.02)\n"
        f"runpy.run_path({upstream.__file__!r}, run_name='__main__')"
    )
    servers = {"slow": child | {"args": ["-c", held]}, "quick": child | {"args": [upstream.__file__]}}
    app = App.from_config(saved(tmp_path / "mcp.json", {"mcpServers": servers}))
    with Client(app) as client:
        eventually(lambda: "quick_add" in app.catalog.tools)
        (tmp_path / "go").touch()
        eventually(lambda: "slow_add" in app.catalog.tools)
        names = [tool["name"] for tool in client.list_tools()]
    assert [name for name in names if name.endswith("_add")] == ["slow_add", "quick_add"]


def test_a_command_may_use_its_own_env(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "outer")
    entry = {"command": "npx", "args": ["mcp-remote", "--header", "Authorization:${AUTH}", "${KEY}"]}
    entry["env"] = {"AUTH": "Bearer ${KEY}", "KEY": "inner"}
    other = {"command": "x", "args": ["${KEY}"]}
    servers = read_servers(saved(tmp_path / "mcp.json", {"mcpServers": {"a": entry, "b": other}}))
    assert [server.command[-2:] for server, _ in servers] == [
        ["Authorization:Bearer outer", "inner"],
        ["x", "outer"],
    ]


def test_a_command_line_that_is_longer_than_a_files_name(tmp_path):
    document = {"mcpServers": {"a": {"command": f"serve --token {'x' * 300}"}}}
    [(server, _)] = read_servers(saved(tmp_path / "mcp.json", document))
    assert server.command == ["serve", "--token", "x" * 300]


@pytest.mark.parametrize(("tools", "served"), [(["add"], ["add"]), (["*"], ["add", "die"]), ([], [])])
def test_copilots_list_of_tools(tmp_path, tools, served):
    document = {"mcpServers": {"a": {"type": "local", "command": "x", "tools": tools}}}
    [(server, _)] = read_servers(saved(tmp_path / "mcp.json", document))
    assert list(filter(server.serves, ["add", "die"])) == served
