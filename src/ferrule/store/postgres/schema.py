"""An app's schema: its name, its format, and its creation and migration under a lock."""

import hashlib
import re
from importlib.resources import files

from ferrule.errors import StoreError
from ferrule.store.postgres.database import Connection, Database
from ferrule.store.postgres.jobs import Jobs

FORMAT = 2
MIGRATION_SECONDS = 600

_SCRIPTS = ("tables", "counts", "records", "tasks", "leases")
# Settings ride on the functions, and the session keeps none. Plans are made once for each connection, often
# while the tables are tiny, and must still suit them when they are large: hence indexes only.
# A function with a leading underscore is called only by others, and inherits theirs.
_CONFIGURE_FUNCTIONS = """
DO $$ DECLARE _function regprocedure; BEGIN
    FOR _function IN
        SELECT p.oid FROM pg_proc p JOIN pg_language l ON l.oid = p.prolang
        WHERE p.pronamespace = current_schema()::regnamespace AND l.lanname = 'plpgsql'
            AND NOT starts_with(p.proname, '_') AND p.prorettype <> 'trigger'::regtype
    LOOP
        EXECUTE format(
            'ALTER FUNCTION %s SET search_path FROM CURRENT SET lock_timeout = 4000 SET jit = off '
            'SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off '
            'SET enable_hashjoin = off SET enable_mergejoin = off SET enable_sort = off '
            'SET extra_float_digits = 1',
            _function
        );
    END LOOP;
END $$;
"""


def schema_name(app_name: str) -> str:
    """A plain identifier. The digest keeps apart names that differ only in case, punctuation or their end."""
    readable = re.sub(r"[^a-z0-9]+", "_", app_name.lower())[:32].strip("_")
    digest = hashlib.sha256(app_name.encode(errors="surrogatepass")).hexdigest()
    return f"ferrule_{readable}_{digest[:12]}"


def check_format(schema: str, found: int) -> None:
    """Refuse a format that this version must not write to."""
    if found > FORMAT:
        raise StoreError(
            f"The schema {schema} is in format {found}, which is newer than the format {FORMAT} that this "
            "version of Ferrule reads. Upgrade Ferrule."
        )


async def migrate(database: Database, schema: str, jobs: Jobs) -> str:
    """Create the schema or bring it up to date, and return the store's id."""

    async def plan(connection: Connection) -> tuple[str, ...]:
        return (await jobs.queries(connection).plan_upgrade()).statements

    async def upgrade(connection: Connection) -> str:
        # The timeout frees the lock if this process freezes while it holds it.
        await connection.execute(
            "SET LOCAL idle_in_transaction_session_timeout = '10s'; SET LOCAL statement_timeout = 0;"
            "SET LOCAL enable_seqscan = on; SET LOCAL enable_sort = on;"
            f"SET LOCAL search_path = {schema}; SELECT pg_advisory_xact_lock(hashtextextended('{schema}', 0))"
        )
        found, _ = await _identify(connection, schema)
        if found < FORMAT:
            await _install(connection, schema, jobs, found)
        else:
            # `upgrade` runs the same plan under a session's lock, which a pooler in transaction mode loses.
            for statement in await plan(connection):
                await connection.execute(statement)
        await jobs.disable_notifications(connection)
        return (await _identify(connection, schema))[1]

    found, store_id = await database.use(lambda connection: _identify(connection, schema))
    if found == FORMAT and not await database.use(plan):
        return store_id
    try:
        return await database.use(upgrade, transaction=True, seconds=MIGRATION_SECONDS)
    except StoreError as error:
        raise type(error)(f"Cannot {'upgrade' if found else 'create'} the schema {schema}. {error}") from None


async def _identify(connection: Connection, schema: str) -> tuple[int, str]:
    """The format and the id. Format 0 means that there is nothing yet."""
    exists = "SELECT FROM pg_tables WHERE schemaname = $1 AND tablename = 'meta'"
    if not (await connection.execute(exists, [schema])).rowcount:
        return 0, ""
    [(found, store_id)] = await (await connection.execute(f"SELECT format, id FROM {schema}.meta")).fetchall()
    check_format(schema, found)
    return found, store_id


async def _install(connection: Connection, schema: str, jobs: Jobs, found: int) -> None:
    queries = jobs.queries(connection)
    before, after = _script("from_format_1").split("-- After the new schema is made --")
    if found:
        # Format 1 had altered PgQueuer's tables. They are made anew, and filled from the tasks' records.
        await connection.execute(before)
        await queries.uninstall()
    # IF NOT EXISTS needs the right to create schemas, even where an administrator has made this one.
    elif not (await connection.execute("SELECT FROM pg_namespace WHERE nspname = $1", [schema])).rowcount:
        await connection.execute(f"CREATE SCHEMA {schema}")
    await queries.install(create_schema=False)
    await connection.execute("\n".join([*map(_script, _SCRIPTS), _CONFIGURE_FUNCTIONS]))
    if found:
        await connection.execute(f"{after}; UPDATE meta SET format = {FORMAT}")
        working = "ARRAY(SELECT id FROM tasks WHERE turn IS NOT NULL ORDER BY turn, created_at)"
        [(reply,)] = await (await connection.execute(f"SELECT _with_jobs(NULL, NULL, {working})")).fetchall()
        await jobs.apply(connection, reply)
    else:
        await connection.execute(f"INSERT INTO meta (format) VALUES ({FORMAT})")


def _script(name: str) -> str:
    return (files(__package__) / f"{name}.sql").read_text("utf-8")
