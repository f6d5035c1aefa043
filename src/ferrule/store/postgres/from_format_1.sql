-- Turns the tables of format 1 into those of format 2. The rest of the schema is then made as for a new one.

LOCK meta, pgqueuer, tasks, runs, journals;

CREATE TEMPORARY TABLE old_functions ON COMMIT DROP AS
SELECT proname AS name, oidvectortypes(proargtypes) AS arguments FROM pg_proc
WHERE pronamespace = current_schema()::regnamespace;

DROP VIEW live_tasks;
DO $$ DECLARE _old record; BEGIN
    FOR _old IN SELECT * FROM old_functions LOOP
        EXECUTE format('DROP FUNCTION %I(%s) CASCADE', _old.name, _old.arguments);
    END LOOP;
    FOR _old IN SELECT indexrelid FROM pg_index WHERE indrelid = 'tasks'::regclass AND NOT indisprimary LOOP
        EXECUTE format('DROP INDEX %s', _old.indexrelid::regclass);
    END LOOP;
END $$;

ALTER TABLE tasks ALTER turn DROP NOT NULL, ADD free_at float8, ADD lease_seconds float8, ADD due_at float8,
    ADD signals json, ADD errored boolean NOT NULL DEFAULT false;

-- Format 1 dated a job's heartbeat at the end of its lease.
UPDATE tasks SET free_at = coalesce((
    SELECT date_part('epoch', CASE WHEN token IS NULL THEN execute_after ELSE heartbeat END)
    FROM pgqueuer WHERE pgqueuer.id = job
), updated_at) WHERE status = 'working';
UPDATE tasks SET turn = NULL WHERE status <> 'working';

-- Escapes are masked, because PostgreSQL's JSON refuses some that Python writes.
DO $$ DECLARE _id text; BEGIN
    FOR _id IN SELECT id FROM tasks WHERE status = 'completed' AND detail ~ '"isError": ?true' LOOP
        BEGIN
            UPDATE tasks SET errored = true
            WHERE id = _id AND replace(detail, '\u', '\n')::json #>> '{result,isError}' = 'true';
        EXCEPTION WHEN invalid_text_representation THEN
        END;
    END LOOP;
END $$;

ALTER TABLE tasks DROP job;
ALTER TABLE tasks ADD job bigint;
ALTER TABLE meta DROP unfinished;
DROP TABLE owners;
DROP SEQUENCE current_turn;

-- After the new schema is made --

INSERT INTO counts
SELECT coalesce(owner_digest, 'tasks'), count(turn), count(*) - count(turn) FROM tasks WHERE NOT finished(status)
GROUP BY ROLLUP (owner_digest) HAVING count(*) > 0;
SELECT setval('claimed_turn', greatest(1, min(turn) - 1)) FROM tasks;

-- A replica of format 1 is told why it cannot go on, in a way that makes its clients try again. `append`
-- is unchanged, so it still records the step that it is in.
DO $$ DECLARE _old record; BEGIN
    FOR _old IN SELECT * FROM old_functions WHERE NOT starts_with(name, '_') AND to_regproc(name) IS NULL LOOP
        EXECUTE format($stub$
            CREATE FUNCTION %I(%s) RETURNS boolean LANGUAGE plpgsql AS $body$ BEGIN
                RAISE cannot_connect_now USING MESSAGE = 'a newer Ferrule has upgraded the store. Upgrade this replica';
            END $body$
        $stub$, _old.name, _old.arguments);
    END LOOP;
END $$;
