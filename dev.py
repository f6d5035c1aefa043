"""Sets up .venv, then serves the example, runs the tests or checks the code. It needs only Python.

python dev.py serve [ferrule run options]
python dev.py test [pytest options]
python dev.py lint
python dev.py lowest [pytest options]
"""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
NODE = ROOT / "tests" / "node"
# A later -n among the options wins. Each worker starts servers and browsers, so more do not help.
PARALLEL = ["-n", "auto", "--maxprocesses", "8"] if (os.cpu_count() or 1) > 1 else []
# Between them, these reach every direct dependency.
LOWEST_TESTS = """
    tests/auth/test_tokens.py
    tests/catalog/test_declaring.py
    tests/catalog/test_schemas.py
    tests/cli/test_calling.py
    tests/cli/test_checking.py
    tests/cli/test_mistakes.py
    tests/cli/test_reloading.py
    tests/serving/test_header_limits.py
    tests/serving/test_shutdown.py
    tests/settings/test_loading.py
    tests/store/test_postgres_contract.py
    tests/store/test_url.py
    tests/test_telemetry.py
    tests/testing
    tests/transport/http/test_sessions.py
"""


def say(text):
    print(f"dev.py: {text}", file=sys.stderr, flush=True)


def run(*command, cwd=ROOT, stdout=None):
    return subprocess.call([str(part) for part in command], cwd=cwd, stdout=stdout)


def require(what, *command):
    if run(*command, stdout=subprocess.DEVNULL):
        sys.exit(f"dev.py: could not {what}. The reason is above.")


def fingerprint(path):
    """Changes when the file does, and when the checkout moves."""
    return hashlib.sha256(os.fsencode(path) + path.read_bytes()).hexdigest()


def is_current(stamp, source):
    return stamp.is_file() and stamp.read_text() == fingerprint(source)


def make_venv():
    if PYTHON.exists():
        return
    if VENV.is_dir() and any(VENV.iterdir()):
        sys.exit(f"dev.py: {VENV} has no working Python. Delete that folder and try again.")
    say("making .venv")
    require("make .venv", sys.executable, "-m", "venv", "--without-pip", VENV)


def install(dev):
    """Add to .venv what it lacks. Nothing is removed, and nothing that fits is upgraded."""
    import tomllib

    project = ROOT / "pyproject.toml"
    stamps = [VENV / "installed-dev"] if dev else [VENV / "installed", VENV / "installed-dev"]
    make_venv()
    if any(is_current(stamp, project) for stamp in stamps):
        return
    # An environment made by uv has no pip either.
    if run(PYTHON, "-c", "import importlib.util as u; raise SystemExit(not u.find_spec('pip'))"):
        require("add pip (on Debian and Ubuntu, install python3-venv)", PYTHON, "-m", "ensurepip")
    wanted = ["--editable", "."]
    if dev:
        groups = tomllib.loads(project.read_text(encoding="utf-8"))["dependency-groups"]
        wanted = ["--editable", ".[postgres,search]", *groups["dev"]]
    say("installing packages")
    require("install packages", PYTHON, "-m", "pip", "install", "-q", "--disable-pip-version-check", *wanted)
    stamps[0].write_text(fingerprint(project))


def install_node_packages():
    lock, stamp = NODE / "package-lock.json", NODE / "node_modules" / "installed"
    if is_current(stamp, lock):
        return
    npm = shutil.which("npm")
    if npm:
        say("installing the npm packages that the tests use")
    if npm and not run(npm, "ci", "--no-audit", "--no-fund", "--loglevel=error", cwd=NODE):
        stamp.write_text(fingerprint(lock))
    else:
        say(f"{'npm ci failed' if npm else 'there is no npm'}, so the tests that need Node will skip")


def install_agent_libraries():
    """They need other versions of the SDK, so they get an environment of their own."""
    wanted, folder = ROOT / "tests" / "agents" / "requirements.txt", VENV / "agents"
    if is_current(stamp := folder / "installed", wanted):
        return
    say("installing the agent libraries that the tests use")
    require("make an environment", sys.executable, "-m", "venv", "--clear", "--without-pip", folder)
    pip = (
        PYTHON,
        "-m",
        "pip",
        "--python",
        folder / PYTHON.relative_to(VENV),
        "install",
        "-q",
        "--no-compile",
    )
    require("install the agent libraries", *pip, "--disable-pip-version-check", "-r", wanted)
    stamp.write_text(fingerprint(wanted))


def become(*arguments):
    """Run Python in .venv so that signals and the exit status are its own."""
    command = [str(PYTHON), *arguments]
    os.chdir(ROOT)
    if os.name != "nt":
        os.execv(PYTHON, command)
    # On Windows, Ctrl+C reaches the child too, and it needs time to finish.
    signal.signal(signal.SIGINT, lambda *_: None)
    sys.exit(run(*command))


def serve(options):
    install(dev=False)
    become("-m", "ferrule", "run", "examples/refund_desk.py", "--transport", "http", *options)


def test(options):
    install(dev=True)
    install_node_packages()
    install_agent_libraries()
    become("-m", "pytest", *PARALLEL, *options)


def lowest(options):
    """Test in a second environment, with each direct dependency at the floor that pyproject.toml gives it."""
    import tomllib

    install(dev=True)
    project, folder = ROOT / "pyproject.toml", VENV / "lowest"
    python, stamp = folder / PYTHON.relative_to(VENV), folder / "installed"
    if not is_current(stamp, project):
        declared = tomllib.loads(project.read_text(encoding="utf-8"))
        extras = declared["project"]["optional-dependencies"]
        direct = sum(extras.values(), declared["project"]["dependencies"])
        if unbounded := [each for each in direct if ">=" not in each.partition(";")[0]]:
            sys.exit(f"dev.py: give {unbounded[0]} a floor in pyproject.toml.")
        # Exact pins, so that a floor which cannot be installed fails, where a resolver would go higher.
        floors = [each.replace(">=", "==", 1) for each in direct]
        say("installing the lowest versions")
        require("make an environment", sys.executable, "-m", "venv", "--clear", "--without-pip", folder)
        pip = (PYTHON, "-m", "pip", "--python", python, "install", "-q", "--disable-pip-version-check")
        require(
            "install the lowest versions", *pip, "-e", ".", *floors, *declared["dependency-groups"]["dev"]
        )
        stamp.write_text(fingerprint(project))
    sys.exit(run(python, "-m", "pytest", *(options or [*PARALLEL, *LOWEST_TESTS.split()])))


def lint(options):
    install(dev=True)
    checks = (["ruff", "check", ".", *options], ["ruff", "format", "--check", "."], ["mypy"])
    statuses = [run(PYTHON, "-m", *check) for check in checks]
    statuses.append(run(PYTHON.with_name("lint-imports"), "--no-cache"))
    sys.exit(1 if any(statuses) else 0)


def main(name="", *options):
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"dev.py: Ferrule needs Python 3.11 or later, and this is {sys.version.split()[0]}.")
    commands = {"serve": serve, "test": test, "lint": lint, "lowest": lowest}
    if name not in commands:
        print(__doc__)
        sys.exit(0 if name in ("-h", "--help") else 2)
    commands[name](options)


if __name__ == "__main__":
    main(*sys.argv[1:])
