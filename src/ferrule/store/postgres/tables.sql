-- Format 2, beside PgQueuer's own tables. Times are seconds since the epoch on the database's clock. Values
-- are text, not JSON, because the JSON types refuse \u0000. Text of any length is indexed by its digest.
-- A table that format 1 had is there already when this runs in a migration.

-- One row, which only a migration writes.
CREATE TABLE IF NOT EXISTS meta (
    format integer NOT NULL,
    id text NOT NULL DEFAULT gen_random_uuid()
);

CREATE TABLE IF NOT EXISTS records (
    space text COLLATE "C",
    key_digest bytea,
    value text NOT NULL,
    expires_at float8 NOT NULL,
    PRIMARY KEY (space, key_digest)
);
CREATE INDEX IF NOT EXISTS records_expires_at_idx ON records (expires_at);

CREATE TABLE IF NOT EXISTS runs (
    id text COLLATE "C" PRIMARY KEY,
    token text,
    leased_until float8 NOT NULL,
    kept_until float8 NOT NULL
);
CREATE INDEX IF NOT EXISTS runs_kept_until_idx ON runs (kept_until);

CREATE TABLE IF NOT EXISTS journals (
    id text COLLATE "C",
    key_digest bytea,
    position bigint GENERATED ALWAYS AS IDENTITY,
    key text NOT NULL,
    value text NOT NULL,
    PRIMARY KEY (id, key_digest)
);

-- A working task has a PgQueuer job, a `turn` and a `free_at`: when it was queued, or when its delay or its
-- lease ends. `token` says who may write. `job` is the id that the dequeue gave, while the task is leased.
CREATE TABLE IF NOT EXISTS tasks (
    id text COLLATE "C" PRIMARY KEY,
    owner text NOT NULL,
    tool text NOT NULL,
    request text NOT NULL,
    status text NOT NULL,
    message text,
    detail text NOT NULL,
    expires_at float8,
    created_at float8 NOT NULL,
    updated_at float8 NOT NULL,
    revision integer NOT NULL DEFAULT 0,
    attempts integer NOT NULL DEFAULT 0,
    crashes integer NOT NULL DEFAULT 0,
    owner_digest bytea NOT NULL,
    turn bigint,
    token text,
    job bigint,
    free_at float8,
    lease_seconds float8,
    due_at float8,
    signals json,
    errored boolean NOT NULL DEFAULT false
);
-- A task that leaves the queue leaves dead entries at its head, however many finished tasks the table holds.
ALTER TABLE tasks SET (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);
-- For lists. "POSIX" sorts like "C", and a query must name it to use the index. Otherwise the planner, to
-- which all indexes of a small table look alike, would read through one of these to find an id.
-- For the same reason, a condition that is always true keeps an index for queries that name its first column.
CREATE INDEX tasks_by_status ON tasks (status COLLATE "POSIX", created_at, id COLLATE "POSIX");
CREATE INDEX tasks_by_owner ON tasks (owner_digest, status COLLATE "POSIX", created_at, id COLLATE "POSIX")
WHERE owner_digest IS NOT NULL;
CREATE INDEX tasks_by_tool
ON tasks (tool COLLATE "POSIX", status COLLATE "POSIX", created_at, id COLLATE "POSIX")
WHERE tool COLLATE "POSIX" IS NOT NULL;
CREATE INDEX tasks_failed ON tasks (status COLLATE "POSIX", created_at, id COLLATE "POSIX", expires_at)
WHERE status = 'failed' OR errored;
CREATE INDEX tasks_asking ON tasks (expires_at) WHERE status = 'input_required';
CREATE INDEX tasks_finished ON tasks (expires_at) WHERE status IN ('completed', 'failed', 'cancelled');
CREATE INDEX tasks_due ON tasks (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX tasks_queued ON tasks (tool, free_at, turn) WHERE token IS NULL AND free_at IS NOT NULL;
CREATE INDEX tasks_leased ON tasks (tool, free_at) WHERE token IS NOT NULL;
CREATE INDEX tasks_by_turn ON tasks (tool, owner_digest, turn) WHERE turn IS NOT NULL;

-- The highest turn that was claimed. A sequence, because setting one takes no lock that lasts.
CREATE SEQUENCE claimed_turn;

-- A count is the sum of the rows with its name: an owner's digest, 'tasks' or 'signals'. A writer changes
-- a row that nobody else has locked, or adds one, so writers never wait for each other.
CREATE TABLE counts (name bytea NOT NULL, active bigint NOT NULL, parked bigint NOT NULL) WITH (fillfactor = 50);
CREATE INDEX counts_by_name ON counts (name);

-- `waking` is set while tasks that waited for the signal have yet to be woken.
CREATE TABLE signals (
    name text COLLATE "C",
    number bigint GENERATED ALWAYS AS IDENTITY,
    key_digest bytea NOT NULL UNIQUE,
    expires_at float8 NOT NULL,
    waking boolean NOT NULL DEFAULT false,
    value text NOT NULL,
    PRIMARY KEY (name, number)
);
CREATE INDEX signals_by_expiry ON signals (expires_at) WHERE NOT waking;
CREATE INDEX signals_waking ON signals (waking) WHERE waking;

-- What parked tasks wait for. `taken` is the number of the last signal of the name that the task has had.
CREATE TABLE waits (name text COLLATE "C" NOT NULL, taken bigint NOT NULL, task text COLLATE "C" NOT NULL);
CREATE INDEX waits_by_name ON waits (name, taken);
CREATE INDEX waits_by_task ON waits (task);

CREATE TABLE events (
    writer xid8 NOT NULL DEFAULT pg_current_xact_id(),
    sent_at timestamptz NOT NULL DEFAULT now(),
    payloads text[] NOT NULL
);
CREATE INDEX events_by_writer ON events (writer);

CREATE FUNCTION clock() RETURNS float8 LANGUAGE sql STABLE AS $$ SELECT date_part('epoch', now()) $$;

CREATE FUNCTION after(ttl float8) RETURNS float8 LANGUAGE sql STABLE
AS $$ SELECT coalesce(date_part('epoch', now()) + ttl, 'infinity') $$;

CREATE FUNCTION digest(value text) RETURNS bytea LANGUAGE sql STABLE
AS $$ SELECT sha256(convert_to(value, 'UTF8')) $$;

CREATE FUNCTION finished(status text) RETURNS boolean LANGUAGE sql IMMUTABLE
AS $$ SELECT status IN ('completed', 'failed', 'cancelled') $$;

CREATE FUNCTION parked(status text) RETURNS boolean LANGUAGE sql IMMUTABLE
AS $$ SELECT status IN ('waiting', 'input_required') $$;

CREATE FUNCTION present(task tasks) RETURNS boolean LANGUAGE sql STABLE
AS $$ SELECT (finished(task.status) AND task.expires_at <= clock()) IS NOT TRUE $$;
