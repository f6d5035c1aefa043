"""The tables, and how a file comes to have them."""

import secrets
import sqlite3

from ferrule.errors import StoreError

APPLICATION_ID = int.from_bytes(b"Frrl")

_IS_FINISHED = "IN ('completed', 'failed', 'cancelled')"
_COUNT_TASK = """
    UPDATE apps SET unfinished = unfinished + {step} WHERE number = new.app;
    INSERT INTO owners VALUES (new.app, new.owner, {step})
        ON CONFLICT (app, owner) DO UPDATE SET unfinished = unfinished + excluded.unfinished;
"""
_OPEN_LANE = "INSERT OR IGNORE INTO lanes (app, owner, tool) VALUES (new.app, new.owner, new.tool);"
_CLOSE_LANE = """
    DELETE FROM lanes WHERE app = old.app AND owner = old.owner AND tool = old.tool AND NOT EXISTS (
        SELECT 1 FROM jobs INDEXED BY jobs_ready
        WHERE app = old.app AND owner = old.owner AND tool = old.tool AND due IS NULL
    );
"""

_FORMAT_1 = (
    """CREATE TABLE apps (
        number INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, id TEXT NOT NULL,
        unfinished INTEGER NOT NULL DEFAULT 0
    )""",
    """CREATE TABLE records (
        app INTEGER NOT NULL, space TEXT NOT NULL, key TEXT NOT NULL, expires_at REAL, value TEXT NOT NULL,
        PRIMARY KEY (app, space, key)
    )""",
    "CREATE INDEX records_by_expiry ON records (expires_at) WHERE expires_at IS NOT NULL",
    """CREATE TABLE journal (
        number INTEGER PRIMARY KEY, app INTEGER NOT NULL, id TEXT NOT NULL, key TEXT NOT NULL,
        value TEXT NOT NULL, UNIQUE (app, id, key)
    )""",
    """CREATE TABLE tasks (
        number INTEGER PRIMARY KEY, app INTEGER NOT NULL, id TEXT NOT NULL, owner TEXT NOT NULL,
        tool TEXT NOT NULL, status TEXT NOT NULL, expires_at REAL, created_at REAL NOT NULL,
        updated_at REAL NOT NULL, revision INTEGER NOT NULL DEFAULT 0, attempts INTEGER NOT NULL DEFAULT 0,
        crashes INTEGER NOT NULL DEFAULT 0, message TEXT, detail TEXT NOT NULL, UNIQUE (app, id)
    )""",
    "CREATE INDEX tasks_by_age ON tasks (app, created_at, id)",
    "CREATE INDEX tasks_by_owner ON tasks (app, owner, created_at, id)",
    f"CREATE INDEX tasks_finished ON tasks (expires_at) WHERE status {_IS_FINISHED}",
    "CREATE INDEX tasks_waiting ON tasks (app, expires_at) WHERE status = 'input_required'",
    # Apart from its task, because an update rewrites a whole row and a request can be megabytes.
    "CREATE TABLE requests (task INTEGER PRIMARY KEY, request TEXT NOT NULL)",
    # Unfinished tasks are counted as they come and go, so that checking a limit is one look-up.
    """CREATE TABLE owners (
        app INTEGER NOT NULL, owner TEXT NOT NULL, unfinished INTEGER NOT NULL, PRIMARY KEY (app, owner)
    ) WITHOUT ROWID""",
    f"CREATE TRIGGER task_created AFTER INSERT ON tasks BEGIN {_COUNT_TASK.format(step=1)} END",
    f"""CREATE TRIGGER task_finished AFTER UPDATE OF status ON tasks
    WHEN (old.status {_IS_FINISHED}) != (new.status {_IS_FINISHED}) BEGIN
        {_COUNT_TASK.format(step=f"CASE WHEN new.status {_IS_FINISHED} THEN -1 ELSE 1 END")}
        DELETE FROM owners WHERE app = new.app AND owner = new.owner AND unfinished = 0;
    END""",
    # A job is what can be leased: a run, which has `expires_at`, or a working task, which has `task`, `owner`
    # and `tool`. `due` is when its lease or delay ends. A task with no `due` is ready to be claimed.
    """CREATE TABLE jobs (
        app INTEGER NOT NULL, id TEXT NOT NULL, token TEXT, due REAL, expires_at REAL,
        task INTEGER, owner TEXT, tool TEXT, PRIMARY KEY (app, id)
    ) WITHOUT ROWID""",
    "CREATE INDEX jobs_ready ON jobs (app, owner, tool, task) WHERE due IS NULL",
    "CREATE INDEX jobs_due ON jobs (app, tool, due) WHERE due IS NOT NULL AND tool IS NOT NULL",
    "CREATE INDEX jobs_by_expiry ON jobs (expires_at) WHERE expires_at IS NOT NULL",
    # An owner has a lane for each tool of which it has ready tasks. The lowest turn is served next.
    """CREATE TABLE lanes (
        turn INTEGER PRIMARY KEY, app INTEGER NOT NULL, owner TEXT NOT NULL, tool TEXT NOT NULL,
        UNIQUE (app, owner, tool)
    )""",
    "CREATE INDEX lanes_by_turn ON lanes (app, tool, turn)",
    f"CREATE TRIGGER job_added AFTER INSERT ON jobs WHEN new.due IS NULL BEGIN {_OPEN_LANE} END",
    f"CREATE TRIGGER job_freed AFTER UPDATE OF due ON jobs WHEN new.due IS NULL BEGIN {_OPEN_LANE} END",
    f"CREATE TRIGGER job_taken AFTER UPDATE OF due ON jobs WHEN old.due IS NULL BEGIN {_CLOSE_LANE} END",
    f"CREATE TRIGGER job_removed AFTER DELETE ON jobs WHEN old.due IS NULL BEGIN {_CLOSE_LANE} END",
    # The newest event always stays, so numbers have no gaps and a listener can tell when it has missed some.
    """CREATE TABLE events (
        number INTEGER PRIMARY KEY, app INTEGER NOT NULL, kind TEXT NOT NULL, key TEXT NOT NULL
    )""",
    """CREATE TRIGGER events_trimmed AFTER INSERT ON events WHEN new.number % 100 = 0 BEGIN
        DELETE FROM events WHERE number <= new.number - 10000;
    END""",
)

_IS_PARKED = "IN ('waiting', 'input_required')"
_PARKED_CHANGE = f"(new.status {_IS_PARKED}) - (old.status {_IS_PARKED})"
_UNFINISHED_CHANGE = f"(old.status {_IS_FINISHED}) - (new.status {_IS_FINISHED})"

_FORMAT_2 = (
    "ALTER TABLE tasks ADD COLUMN due_at REAL",
    "ALTER TABLE tasks ADD COLUMN errored INTEGER NOT NULL DEFAULT 0",
    """UPDATE tasks SET errored = 1 WHERE status = 'completed'
    AND CASE WHEN json_valid(detail) THEN json_extract(detail, '$.result.isError') END""",
    "CREATE INDEX tasks_due ON tasks (app, due_at) WHERE due_at IS NOT NULL",
    """CREATE INDEX tasks_failed ON tasks (app, status, created_at, id, expires_at)
    WHERE status = 'failed' OR errored""",
    "DROP INDEX tasks_by_age",
    "CREATE INDEX tasks_by_age ON tasks (app, status, created_at, id)",
    "DROP INDEX tasks_by_owner",
    "CREATE INDEX tasks_by_owner ON tasks (app, owner, status, created_at, id, tool)",
    "CREATE INDEX tasks_by_tool ON tasks (app, tool, status, created_at, id)",
    # `ready_at` is when a job with no `due` became ready. `capped` is whether it was claimed under a cap.
    "ALTER TABLE jobs ADD COLUMN ready_at REAL",
    "ALTER TABLE jobs ADD COLUMN capped INTEGER NOT NULL DEFAULT 0",
    "UPDATE jobs SET ready_at = (SELECT updated_at FROM tasks WHERE number = task)",
    "CREATE INDEX jobs_by_wait ON jobs (app, tool, ready_at) WHERE due IS NULL",
    # Parked tasks are among the unfinished ones.
    "ALTER TABLE apps ADD COLUMN parked INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE owners ADD COLUMN parked INTEGER NOT NULL DEFAULT 0",
    """UPDATE apps SET parked = (
        SELECT count(*) FROM tasks WHERE app = apps.number AND status = 'input_required'
    )""",
    """UPDATE owners SET parked = (
        SELECT count(*) FROM tasks INDEXED BY tasks_by_owner
        WHERE app = owners.app AND owner = owners.owner AND status = 'input_required'
    )""",
    "DROP TRIGGER task_created",
    """CREATE TRIGGER task_created AFTER INSERT ON tasks BEGIN
        UPDATE apps SET unfinished = unfinished + 1 WHERE number = new.app;
        INSERT INTO owners VALUES (new.app, new.owner, 1, 0)
            ON CONFLICT (app, owner) DO UPDATE SET unfinished = unfinished + 1;
    END""",
    "DROP TRIGGER task_finished",
    f"""CREATE TRIGGER task_moved AFTER UPDATE OF status ON tasks WHEN old.status != new.status BEGIN
        UPDATE apps SET unfinished = unfinished + {_UNFINISHED_CHANGE}, parked = parked + {_PARKED_CHANGE}
            WHERE number = new.app;
        INSERT INTO owners VALUES (new.app, new.owner, {_UNFINISHED_CHANGE}, {_PARKED_CHANGE})
            ON CONFLICT (app, owner) DO UPDATE
            SET unfinished = unfinished + excluded.unfinished, parked = parked + excluded.parked;
        DELETE FROM owners WHERE app = new.app AND owner = new.owner AND unfinished = 0;
    END""",
    # AUTOINCREMENT, so that a number is not used again once its signal has expired.
    """CREATE TABLE signals (
        number INTEGER PRIMARY KEY AUTOINCREMENT, app INTEGER NOT NULL, name TEXT NOT NULL, key TEXT NOT NULL,
        expires_at REAL NOT NULL, value TEXT NOT NULL, UNIQUE (app, name, key)
    )""",
    "CREATE INDEX signals_by_name ON signals (app, name)",
    "CREATE INDEX signals_by_expiry ON signals (expires_at)",
    "ALTER TABLE apps ADD COLUMN signals INTEGER NOT NULL DEFAULT 0",
    """CREATE TRIGGER signal_added AFTER INSERT ON signals BEGIN
        UPDATE apps SET signals = signals + 1 WHERE number = new.app;
    END""",
    """CREATE TRIGGER signal_removed AFTER DELETE ON signals BEGIN
        UPDATE apps SET signals = signals - 1 WHERE number = old.app;
    END""",
    # The signals that parked tasks wait for. `taken` is the number of the last one that the task has had.
    """CREATE TABLE waits (
        task INTEGER NOT NULL, name TEXT NOT NULL, app INTEGER NOT NULL, taken INTEGER NOT NULL,
        PRIMARY KEY (task, name)
    ) WITHOUT ROWID""",
    "CREATE INDEX waits_by_name ON waits (app, name)",
)

MIGRATIONS: tuple[tuple[str, ...], ...] = (_FORMAT_1, _FORMAT_2)
"""Entry N turns format N into format N + 1. An entry never changes once it is released."""


def check_format(connection: sqlite3.Connection) -> int:
    """The database's format, or 0 if it is empty. Refuses what this version must not write to."""
    [(application, version, used)] = connection.execute(
        "SELECT application_id, user_version, EXISTS (SELECT 1 FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchall()
    if application != APPLICATION_ID and (application or version or used):
        raise StoreError(
            "The SQLite file belongs to another program, and was left as it is. "
            "Set MCP_STORE_URL to a file of its own."
        )
    if version > len(MIGRATIONS):
        raise StoreError(
            f"The SQLite store has format {version}, newer than the format {len(MIGRATIONS)} that this "
            "version reads, and was left as it is. Upgrade Ferrule, or set MCP_STORE_URL to another file."
        )
    return int(version)


def prepare(connection: sqlite3.Connection, app_name: str) -> tuple[int, str]:
    """Bring the format up to date, and return the app's number and id. Writes only what is missing."""
    name = app_name.encode(errors="backslashreplace").decode()
    find = "SELECT number, id FROM apps WHERE name = ?"
    if check_format(connection) < len(MIGRATIONS) or not connection.execute(find, (name,)).fetchall():
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            # Another process may have done the work while this one waited for the lock.
            for migration in MIGRATIONS[check_format(connection) :]:
                for statement in migration:
                    connection.execute(statement)
            connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
            connection.execute(
                "INSERT OR IGNORE INTO apps (name, id) VALUES (?, ?)", (name, secrets.token_hex(16))
            )
    [(number, store_id)] = connection.execute(find, (name,)).fetchall()
    return number, store_id
