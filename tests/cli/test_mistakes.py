import socket
import subprocess
import sys

import pytest

from ferrule.cli import COMMANDS
from tests.support import cli_shop
from tests.support.ports import steady_port

LOADERS = [["worker"], ["list"], ["check"], ["tasks", "list"], ["install", "cursor"], ["dev"]]


def failure(ferrule, *args, code=1):
    result = ferrule(*args, code=code)
    assert result.stdout == ""
    assert "Traceback" not in result.stderr
    return result.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(ferrule, command):
    assert f"ferrule {command} " in ferrule(command, "--help").stdout.partition("Example")[2]


def test_a_misspelt_command_gets_a_suggestion(ferrule):
    assert "'install'" in failure(ferrule, "instal", code=2)


@pytest.mark.parametrize("command", LOADERS, ids=" ".join)
def test_a_missing_file_is_named(ferrule, command):
    assert "nowhere.py" in failure(ferrule, *command, "nowhere.py")


def test_a_wrong_name_offers_the_right_one(ferrule, write_app):
    file = write_app()
    assert f"Did you mean {file}:app?" in failure(ferrule, "list", f"{file}:server")


def test_a_bad_setting_is_named(ferrule, write_app, monkeypatch):
    monkeypatch.setenv("PORT", "eighty")
    assert "PORT in the environment is 'eighty'" in failure(ferrule, "list", write_app())


def test_a_bad_definition_points_at_its_line(ferrule, write_app):
    file = write_app("@app.tool(name='two words')\ndef tool(): ...\n")
    message = failure(ferrule, "list", file)
    assert "two words" in message
    assert f'File "{file}", line 3' in message


def test_a_damaged_store_is_reported(ferrule, write_app, tmp_path, monkeypatch):
    (tmp_path / "junk.db").write_text("not a database" * 100)
    monkeypatch.setenv("MCP_STORE_URL", "sqlite:///junk.db")
    assert "store is damaged" in failure(ferrule, "tasks", "list", write_app())


@pytest.mark.parametrize(
    ("body", "last_line"),
    [
        ("def setup():\n    return 1 / 0\nsetup()\n", "ZeroDivisionError: division by zero"),
        ("import not_installed\n", "ModuleNotFoundError: No module named 'not_installed'"),
        ("def broken(:\n", "SyntaxError: invalid syntax"),
        ("@app.on_startup\ndef connect():\n    raise OSError('no bank')\n", "OSError: no bank"),
    ],
)
def test_a_bug_in_the_app_shows_its_own_frames_alone(ferrule, write_app, body, last_line):
    file = write_app(body)
    lines = ferrule("list", file, code=1).stderr.splitlines()
    frames = [line for line in lines if line.startswith("  File ")]
    assert frames
    assert all(str(file) in frame for frame in frames)
    assert lines[-1] == last_line


@pytest.mark.parametrize("command", [["list"], ["check"]], ids=" ".join)
def test_a_server_that_is_down_is_named_without_its_secrets(ferrule, command):
    port = steady_port()
    message = failure(ferrule, *command, f"http://ada:hunter2@127.0.0.1:{port}/mcp?key=hunter2")
    assert f"Cannot reach http://127.0.0.1:{port}/mcp" in message
    assert "hunter2" not in message


def test_a_server_that_never_answers_is_given_up_on(ferrule, monkeypatch):
    monkeypatch.setattr("ferrule.cli.connection.ANSWER_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "did not answer" in failure(ferrule, "list", f"http://127.0.0.1:{silent.getsockname()[1]}/mcp")


def test_a_wrong_path_points_to_the_endpoint(ferrule, serve):
    assert "/mcp" in failure(ferrule, "list", serve(cli_shop.app).removesuffix("/mcp"))


@pytest.mark.parametrize(
    ("args", "message", "code"),
    [
        (["list", "localhost:3000/mcp"], "http://localhost:3000/mcp", 2),
        (["list", "http://127.0.0.1:port/mcp"], "not a valid URL", 2),
        (["list", "http://127.0.0.1:99999/mcp"], "not a valid URL", 2),
        (["list", "http://"], "not a valid URL", 2),
        (["list", "http://127.0.0.1:1/mcp", "--as", "ada"], "A URL takes --token", 2),
        (["list", "http://127.0.0.1:1/mcp", "--token", "tøken"], "ASCII", 2),
        (["tasks", "list", "http://127.0.0.1:1/mcp"], "not a URL", 2),
    ],
)
def test_a_misused_url_is_explained(ferrule, args, message, code):
    assert message in failure(ferrule, *args, code=code)


def test_run_reports_a_mistake_in_one_line(start, write_app):
    command = start("run", write_app(), "--transport", "pigeon")
    assert command.popen.wait() == 1
    assert command.stderr == "Error: transport is 'pigeon'. It takes stdio, http or dual.\n"


def test_run_imports_no_other_command(write_app):
    file = write_app("""
        import atexit, sys
        atexit.register(lambda: print(*sys.modules, file=sys.stderr))
    """)
    done = subprocess.run(
        [sys.executable, "-m", "ferrule", "run", file], input="", capture_output=True, text=True, check=True
    )
    modules = set(done.stderr.splitlines()[-1].split())
    assert {name for name in modules if name.startswith("ferrule.cli.")} == {
        "ferrule.cli.run",
        "ferrule.cli.options",
        "ferrule.cli.targets",
    }
    assert "rich" not in modules
