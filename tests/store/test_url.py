import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from ferrule.errors import SettingsError
from ferrule.store import Store, store_for


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("sqlite:///store.db", "store.db"),
        ("sqlite:///./data/store.db", "data/store.db"),
        ("sqlite:////var/lib/store.db", "/var/lib/store.db"),
        ("sqlite:/var/lib/store.db", "/var/lib/store.db"),
        ("sqlite://store.db", "store.db"),
        ("sqlite:store.db", "store.db"),
        ("  SQLite:///Store.db\r\n", "Store.db"),
        ("sqlite3:///store.db", "store.db"),
        ("sqlite+aiosqlite:///store.db", "store.db"),
        ("sqlite:////my files/café #1.db", "/my files/café #1.db"),
        ("sqlite:////my%20files/100%.db", "/my files/100%.db"),
        (r"sqlite:///C:\Users\ann\store.db", r"C:\Users\ann\store.db"),
        ("sqlite://C:/Users/ann/store.db", "C:/Users/ann/store.db"),
        ("sqlite:////C:/Users/ann/store.db", "C:/Users/ann/store.db"),
        ("sqlite:///~/store.db", Path.home() / "store.db"),
        ("sqlite://~/store.db", Path.home() / "store.db"),
    ],
)
def test_a_sqlite_url_works_as_people_type_it(url, path):
    assert store_for(url, "desk").path == Path(path)


@pytest.mark.parametrize("url", ["memory://", "Memory:", "sqlite:///:memory:", "sqlite://:memory:"])
def test_memory_is_not_durable(url):
    assert not store_for(url, "desk").durable


@pytest.mark.parametrize(
    "url",
    [
        "redis://ann:hunter2@localhost",
        "postgresql:hunter2",
        "memory://hunter2",
        "/var/lib/hunter2.db",
        r"C:\hunter2.db",
        "sqlite://",
        "sqlite:////var/hunter2/",
        "sqlite:///store.db?key=hunter2",
        "sqlite:///hunter2%00.db",
    ],
)
def test_a_bad_url_is_refused_without_being_repeated(url):
    with pytest.raises(SettingsError, match="MCP_STORE_URL") as refusal:
        store_for(url, "desk")
    assert "hunter2" not in str(refusal.value)


@given(st.sampled_from(["", "sqlite:", "sqlite:///", "sqlite:///~", "memory:"]), st.text())
def test_any_text_gives_a_store_or_a_settings_error(start, rest):
    try:
        outcome = store_for(start + rest, "desk")
    except SettingsError as error:
        outcome = error
    assert isinstance(outcome, Store) or "MCP_STORE_URL" in str(outcome)


@given(st.lists(st.text(), min_size=2, max_size=2, unique=True))
@example(["Desk", "desk"])
@example(["../../etc/passwd", "..\\..\\etc\\passwd"])
@example(["CON", "\ud83d"])
@example(["x" * 500 + "1", "x" * 500 + "2"])
def test_every_app_name_gets_a_plain_file_of_its_own(names):
    first, second = (store_for(None, name).path for name in names)
    assert first.parent == second.parent == store_for(" ", "desk").path.parent
    assert first.name.lower() != second.name.lower()
    for path in (first, second):
        assert len(path.name) < 64
        assert set(path.stem) <= set("abcdefghijklmnopqrstuvwxyz0123456789-")


def test_the_default_file_keeps_its_name_between_versions():
    assert store_for(None, "Refund Desk").path.name == "refund-desk-4cec98ecfc84.db"


def test_choosing_a_store_touches_no_file(tmp_path):
    store_for(f"sqlite:///{tmp_path}/new/store.db", "desk")
    assert list(tmp_path.iterdir()) == []


def test_postgres_without_its_extra_says_what_to_install():
    code = """
import sys
from ferrule.store import store_for
sys.modules["psycopg"] = None
store_for("postgres://localhost/db", "desk")
"""
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "Install ferrule[postgres]" in ran.stderr
