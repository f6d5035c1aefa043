"""Sets up .venv, then serves the example, runs the tests or checks the code. It needs only Python.

python dev.py serve [ferrule run options]
python dev.py test [pytest options]
python dev.py lint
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
        wanted = ["--editable", ".[postgres]", *groups["dev"]]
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
    # A later -n among the options wins. Each worker starts servers and browsers, so more do not help.
    parallel = ["-n", "auto", "--maxprocesses", "8"] if (os.cpu_count() or 1) > 1 else []
    become("-m", "pytest", *parallel, *options)


def lint(options):
    install(dev=True)
    checks = (["ruff", "check", ".", *options], ["ruff", "format", "--check", "."], ["mypy"])
    statuses = [run(PYTHON, "-m", *check) for check in checks]
    statuses.append(run(PYTHON.with_name("lint-imports"), "--no-cache"))
    sys.exit(1 if any(statuses) else 0)


def main(name="", *options):
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"dev.py: Ferrule needs Python 3.11 or later, and this is {sys.version.split()[0]}.")
    commands = {"serve": serve, "test": test, "lint": lint}
    if name not in commands:
        print(__doc__)
        sys.exit(0 if name in ("-h", "--help") else 2)
    commands[name](options)


if __name__ == "__main__":
    main(*sys.argv[1:])
