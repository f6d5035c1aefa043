-- What comes before and after PgQueuer's dequeue and heartbeat: the callers' turns, and the fence.

CREATE FUNCTION _has_ready(_tool text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM tasks WHERE tool = _tool AND token IS NULL AND free_at <= clock());
END $$;

-- How many more of the tool's tasks may be leased.
CREATE FUNCTION _room(_tool text, _caps json, _limit bigint) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    IF _caps ->> _tool IS NULL THEN
        RETURN _limit;
    END IF;
    RETURN greatest(0, least(_limit, (_caps ->> _tool)::bigint - (
        SELECT count(*) FROM tasks WHERE tool = _tool AND token IS NOT NULL AND free_at > clock()
    )));
END $$;

-- Tasks that are free to claim and whose owners are not skipped, with each one's place among its owner's.
-- It takes one step into the index for each owner, from a random one on, until it has enough owners.
CREATE FUNCTION _of_other_owners(_tool text, _skip text[], _limit bigint)
RETURNS TABLE (_id text, _place bigint, _turn bigint, _since float8) LANGUAGE plpgsql AS $$
DECLARE
    _skipped bytea[] := ARRAY(SELECT digest(unnest(_skip)));
    _owner bytea := digest(random()::text);
    _first bytea;
    _left bigint := greatest(_limit, 32);
BEGIN
    WHILE _left > 0 LOOP
        _owner := coalesce(
            (SELECT owner_digest FROM tasks WHERE tool = _tool AND turn IS NOT NULL AND owner_digest > _owner
            ORDER BY owner_digest LIMIT 1),
            (SELECT owner_digest FROM tasks WHERE tool = _tool AND turn IS NOT NULL ORDER BY owner_digest LIMIT 1)
        );
        EXIT WHEN _owner IS NULL OR _owner = _first;
        _first := coalesce(_first, _owner);
        CONTINUE WHEN _owner = ANY (_skipped);
        RETURN QUERY SELECT id::text COLLATE "default", row_number() OVER (), turn, created_at FROM (
            SELECT id, turn, created_at FROM tasks
            WHERE tool = _tool AND owner_digest = _owner AND turn IS NOT NULL AND free_at <= clock()
            ORDER BY turn LIMIT _limit
        ) AS own;
        _left := _left - FOUND::integer;
    END LOOP;
END $$;

-- Writes nothing. Gives [whether tasks are due, the tools worth a dequeue, the shortest lease that ran out].
CREATE FUNCTION find_work(_tools text[], _caps json, _skip text[], _seconds float8) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    _tool text;
    _lapsed float8;
    _shortest float8;
    _found text[] := '{}';
BEGIN
    FOREACH _tool IN ARRAY _tools LOOP
        SELECT min(coalesce(lease_seconds, _seconds)) INTO _lapsed
        FROM tasks WHERE tool = _tool AND token IS NOT NULL AND free_at <= clock();
        CONTINUE WHEN _lapsed IS NULL AND NOT _has_ready(_tool);
        CONTINUE WHEN _room(_tool, _caps, 1) = 0;
        CONTINUE WHEN cardinality(_skip) > 0 AND NOT EXISTS (SELECT FROM _of_other_owners(_tool, _skip, 1));
        _found := _found || _tool;
        _shortest := least(_shortest, _lapsed);
    END LOOP;
    RETURN json_build_array(any_due(), _found, _shortest);
END $$;

-- Claims of one capped tool go one at a time, where PgQueuer would let them race and fail the loser whole.
-- With owners to skip, gives [id, tool] for the tasks that should go to the head of the queue.
CREATE FUNCTION prepare_claim(_tools text[], _caps json, _skip text[], _limit bigint) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    _next record;
    _chosen json[] := '{}';
BEGIN
    PERFORM _lock('cap ' || tool, true) FROM (SELECT json_object_keys(_caps) AS tool ORDER BY 1) AS sorted;
    FOR _next IN
        SELECT _id AS id, tool FROM unnest(_tools) AS tool, _room(tool, _caps, _limit) AS room, LATERAL (
            SELECT * FROM _of_other_owners(tool, _skip, room) ORDER BY _place, _turn LIMIT room
        ) AS own
        WHERE cardinality(_skip) > 0 ORDER BY _place, _turn, _since
    LOOP
        PERFORM FROM tasks WHERE id = _next.id COLLATE "C" AND free_at <= clock() FOR UPDATE SKIP LOCKED;
        CONTINUE WHEN NOT FOUND;
        _chosen := _chosen || json_build_array(_next.id, _next.tool);
        EXIT WHEN cardinality(_chosen) = _limit;
    END LOOP;
    RETURN to_json(_chosen);
END $$;

-- Leases the tasks whose jobs were just dequeued, up to `_max_bytes` of them, and puts the others back.
-- Gives [task, token, journal] for each. Once `_reply_bytes` are used up, tasks are brief and journals null.
CREATE FUNCTION lease_tasks(
    _ids text[], _jobs bigint[], _seconds float8, _skip text[], _tools text[], _full boolean,
    _reply_bytes bigint, _max_bytes bigint
) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _id text;
    _job bigint;
    _task tasks;
    _locked boolean;
    _size bigint;
    _journal json;
    _turn bigint;
    _claims json[] := '{}';
    _ended json[];
    _queued text[];
BEGIN
    FOR _id, _job IN SELECT * FROM unnest(_ids, _jobs) LOOP
        SELECT * INTO _task FROM tasks WHERE id = _id FOR UPDATE SKIP LOCKED;
        _locked := FOUND;
        IF NOT _locked THEN
            SELECT * INTO _task FROM tasks WHERE id = _id;
        END IF;
        -- A lease that is longer than the heartbeat's timeout, or whose holder is writing, keeps its job.
        CONTINUE WHEN _task.token IS NOT NULL AND (_task.free_at > clock() OR NOT _locked);
        -- Whoever has the row may be resuming the task, and counting on the job that is there.
        IF _task.id IS NULL OR (_locked AND _task.status <> 'working') THEN
            _ended := _ended || json_build_array(_id, _job);
        ELSIF NOT _locked OR _task.owner = ANY (_skip) OR _max_bytes <= 0 THEN
            _ended := _ended || json_build_array(_id, _job);
            _queued := _queued || _id;
            IF _task.token IS NOT NULL THEN
                -- Its slot under a cap is given up, so its last worker may not come back.
                UPDATE tasks SET token = gen_random_uuid(), job = NULL WHERE id = _id;
            END IF;
        ELSE
            UPDATE tasks SET
                token = gen_random_uuid(), job = _job, free_at = after(_seconds), lease_seconds = _seconds,
                attempts = attempts + 1, crashes = crashes + (token IS NOT NULL)::integer
            WHERE id = _id RETURNING * INTO _task;
            _turn := greatest(_turn, _task.turn);
            _max_bytes := _max_bytes - _task_bytes(_task);
            SELECT coalesce(sum(octet_length(key) + octet_length(value)), 0) INTO _size FROM journals WHERE id = _id;
            _journal := CASE WHEN _size = 0 THEN '{}'::json END;
            IF _size BETWEEN 1 AND _reply_bytes THEN
                SELECT json_object_agg(key, value ORDER BY position) INTO _journal FROM journals WHERE id = _id;
                _reply_bytes := _reply_bytes - _size;
            END IF;
            _claims := _claims || json_build_array(_task_json(_task, _reply_bytes), _task.token, _journal);
            IF _task_bytes(_task) <= _reply_bytes THEN
                _reply_bytes := _reply_bytes - _task_bytes(_task);
            END IF;
        END IF;
    END LOOP;
    IF cardinality(_skip) = 0 THEN
        PERFORM setval('claimed_turn', _turn) FROM claimed_turn WHERE last_value < _turn;
    END IF;
    -- Other workers may have passed over jobs that this claim locked and did not take.
    IF cardinality(_claims) > 0 AND (_full OR _queued IS NOT NULL)
        AND EXISTS (SELECT FROM unnest(_tools) AS tool WHERE _has_ready(tool)) THEN
        PERFORM _send(ARRAY['work ']);
    END IF;
    RETURN _with_jobs(to_json(_claims), _ended, _queued);
END $$;

-- Gives [the leases that are lost, the jobs to keep alive].
CREATE FUNCTION renew_leases(_ids text[], _tokens text[], _seconds float8) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _id text;
    _token text;
    _lost json[] := '{}';
    _job bigint;
    _held bigint[] := '{}';
BEGIN
    FOR _id, _token IN SELECT * FROM unnest(_ids, _tokens) AS lease(id, token) ORDER BY id COLLATE "C" LOOP
        UPDATE tasks SET free_at = after(_seconds), lease_seconds = _seconds
        WHERE id = _id AND token IS NOT DISTINCT FROM _token RETURNING job INTO _job;
        IF FOUND THEN
            _held := _held || _job;
        ELSE
            UPDATE runs SET leased_until = after(_seconds)
            WHERE id = _id AND token = _token AND greatest(leased_until, kept_until) > clock();
        END IF;
        IF NOT FOUND THEN
            _lost := _lost || json_build_array(_id, _token);
        END IF;
    END LOOP;
    RETURN json_build_array(_lost, array_remove(_held, NULL));
END $$;

CREATE FUNCTION release_lease(_id text, _token text, _delay float8) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _job bigint;
BEGIN
    SELECT job INTO _job FROM tasks WHERE id = _id AND token IS NOT DISTINCT FROM _token FOR UPDATE;
    IF FOUND THEN
        UPDATE tasks SET token = NULL, job = NULL, free_at = after(_delay) WHERE id = _id;
        PERFORM _send(ARRAY['work ']);
        RETURN _with_jobs(NULL, ARRAY[json_build_array(_id, _job)], ARRAY[_id]);
    END IF;
    UPDATE runs SET token = NULL, leased_until = 0 WHERE id = _id AND token = _token;
    RETURN _with_jobs(NULL, NULL, NULL);
END $$;

-- Every tool that has working tasks, at one step into the index for each.
CREATE VIEW working_tools AS
WITH RECURSIVE found(name) AS (
    (SELECT tool FROM tasks WHERE turn IS NOT NULL ORDER BY tool LIMIT 1)
    UNION ALL
    SELECT (SELECT tool FROM tasks WHERE turn IS NOT NULL AND tool > name ORDER BY tool LIMIT 1)
    FROM found WHERE name IS NOT NULL
) SELECT name FROM found WHERE name IS NOT NULL;

CREATE FUNCTION find_unclaimed(_known text[], _seconds float8, _limit bigint) RETURNS text[]
LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT id FROM working_tools, LATERAL (
            SELECT id FROM tasks WHERE tool = name AND token IS NULL AND free_at < after(-_seconds)
            UNION ALL SELECT id FROM tasks WHERE tool = name AND token IS NOT NULL AND free_at < after(-_seconds)
            LIMIT _limit
        ) AS unclaimed WHERE name <> ALL (_known) LIMIT _limit
    );
END $$;

-- The fields of `QueueStats`.
CREATE FUNCTION queue_stats() RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    _count counts := _read_count('tasks');
BEGIN
    RETURN json_build_array(
        _count.active - (SELECT count(*) FROM tasks WHERE token IS NOT NULL),
        clock() - least(clock(), (
            SELECT min(least(
                (SELECT free_at FROM tasks WHERE tool = name AND token IS NULL AND free_at IS NOT NULL
                ORDER BY free_at LIMIT 1),
                (SELECT min(free_at) FROM tasks WHERE tool = name AND token IS NOT NULL)
            )) FROM working_tools
        )),
        _count.parked,
        (SELECT count(*) FROM tasks WHERE (status = 'failed' OR errored) AND (expires_at <= clock()) IS NOT TRUE)
    );
END $$;
