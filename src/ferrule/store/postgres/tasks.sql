-- Tasks' records, and the times and signals that wake them.
--
-- No function reads or writes PgQueuer's queue. One that needs jobs ended or queued returns `_with_jobs`, and
-- the store has PgQueuer do that in the same transaction.
--
-- Locks are taken in this order: names, then tasks by id, then jobs. A claim takes jobs first, and so never
-- waits for a task. Replies are small, since one that a frozen process does not read would keep its locks.

-- `_ended` has [task, job] pairs, where the job may be null. `_queued` has tasks.
CREATE FUNCTION _with_jobs(_result json, _ended json[], _queued text[]) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN json_build_array(_result, coalesce(_ended, '{}'), ARRAY(
        SELECT queued FROM unnest(_queued) AS task, LATERAL (
            SELECT json_build_array(id, tool, coalesce(turn, 0), greatest(free_at - clock(), 0))
            FROM tasks WHERE id = task LIMIT 1
        ) AS found(queued)
    ));
END $$;

-- The fields of `Task`. If its text is over `_max_bytes`, only its id and that size.
CREATE FUNCTION _task_json(t tasks, _max_bytes bigint) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    IF _task_bytes(t) > _max_bytes THEN
        RETURN json_build_array(t.id, _task_bytes(t));
    END IF;
    RETURN json_build_array(
        t.id, t.owner, t.tool, t.request, t.status, t.message, t.detail, t.expires_at::text, t.created_at,
        t.updated_at, t.revision, t.attempts, t.crashes, t.due_at::text, coalesce(t.signals, '{}'), t.errored
    );
END $$;

CREATE FUNCTION _task_bytes(t tasks) RETURNS bigint LANGUAGE sql IMMUTABLE
AS $$ SELECT octet_length(t.request)::bigint + octet_length(t.detail) + coalesce(octet_length(t.message), 0) $$;

-- For each id [task, token, time], or null.
CREATE FUNCTION read_tasks(_ids json, _max_bytes bigint) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN to_json(ARRAY(
        SELECT (
            SELECT json_build_array(_task_json(t, _max_bytes), token, clock())
            FROM tasks t WHERE id = wanted COLLATE "C" AND present(t)
        ) FROM json_array_elements_text(_ids) AS wanted
    ));
END $$;

-- Low turns run first. The turn beside the head of the tool's queue, where a newcomer starts.
CREATE FUNCTION _first_turn(_tool text) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    RETURN 1 + least((SELECT last_value FROM claimed_turn), (
        -- A variable takes the collation of its function's arguments, and the index has the default one.
        SELECT turn FROM tasks WHERE tool = _tool COLLATE "default" AND token IS NULL AND free_at IS NOT NULL
        ORDER BY free_at, turn LIMIT 1
    ));
END $$;

-- For each call the time of creation, 'exists', or the limit that refused it.
CREATE FUNCTION create_tasks(
    _calls json, _per_owner bigint, _total bigint, _parked_per_owner bigint, _parked_total bigint
) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _with_parked boolean := _parked_total IS NULL;
    _app counts := _admit('tasks', json_array_length(_calls), _total, _with_parked);
    _names bytea[];
    _owners counts[];
    _own counts;
    _call record;
    _refused text;
    _lane text;
    _turn bigint;
    _last_turns jsonb := '{}';
    _results json[];
    _created text[];
    _changes counts[];
BEGIN
    SELECT array_agg(name), array_agg(_admit(name, wanted, _per_owner, _with_parked)) INTO _names, _owners FROM (
        SELECT digest(owner) AS name, count(*) AS wanted FROM json_to_recordset(_calls) AS (owner text)
        GROUP BY 1 ORDER BY 1
    ) AS sorted;
    FOR _call IN SELECT *, digest(owner) AS name FROM json_to_recordset(_calls) AS (
        id text, owner text, tool text, request text, message text, detail text, expires_at float8,
        keys text[], entries text[]
    ) LOOP
        _own := _owners[array_position(_names, _call.name)];
        _refused := (SELECT CASE WHEN present(t) THEN 'exists' ELSE 'expired' END FROM tasks t WHERE id = _call.id);
        IF _refused = 'expired' THEN
            DELETE FROM tasks t WHERE id = _call.id AND NOT present(t);
            IF FOUND THEN
                DELETE FROM journals WHERE id = _call.id;
            END IF;
        END IF;
        _refused := CASE
            WHEN _refused = 'exists' THEN _refused
            WHEN _own.active + _own.parked * _with_parked::integer >= _per_owner THEN 'caller'
            WHEN _app.active + _app.parked * _with_parked::integer >= _total THEN 'total'
            WHEN _own.parked >= _parked_per_owner THEN 'parked_caller'
            WHEN _app.parked >= _parked_total THEN 'parked_total'
        END;
        IF _refused IS NULL THEN
            -- Looked up once a batch, since the ends of these indexes have dead entries until a vacuum.
            _lane := _call.name::text || _call.tool;
            _turn := (_last_turns ->> _lane)::bigint + 1;
            IF _turn IS NULL THEN
                _turn := greatest(_first_turn(_call.tool), (
                    SELECT turn + 1 FROM tasks WHERE tool = _call.tool AND owner_digest = _call.name
                    AND turn IS NOT NULL ORDER BY turn DESC LIMIT 1
                ));
            END IF;
            _last_turns := _last_turns || jsonb_build_object(_lane, _turn);
            INSERT INTO tasks (
                id, owner, owner_digest, tool, request, status, message, detail, expires_at, created_at,
                updated_at, free_at, turn
            ) VALUES (
                _call.id, _call.owner, _call.name, _call.tool, _call.request, 'working', _call.message,
                _call.detail, _call.expires_at, clock(), clock(), clock(), _turn
            ) ON CONFLICT (id) DO NOTHING;
            _refused := CASE WHEN NOT FOUND THEN 'exists' END;
        END IF;
        _results := _results || coalesce(to_json(_refused), to_json(clock()));
        CONTINUE WHEN _refused IS NOT NULL;
        IF cardinality(_call.keys) > 0 THEN
            PERFORM _write_journal(_call.id, _call.keys, _call.entries);
        END IF;
        _own.active := _own.active + 1;
        _app.active := _app.active + 1;
        _owners[array_position(_names, _call.name)] := _own;
        _created := _created || _call.id;
        _changes := _changes || (_call.name, 1, 0)::counts;
    END LOOP;
    IF _created IS NOT NULL THEN
        PERFORM _count_tasks(_changes), _send(ARRAY['work ']);
    END IF;
    RETURN _with_jobs(to_json(_results), NULL, _created);
END $$;

-- For each call [attempts, crashes, woken]. Null if the task has changed since `revision`, or `token` is lost.
CREATE FUNCTION update_tasks(_calls json) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _call record;
    _old record;
    _working boolean;
    _woken boolean;
    _crashes integer;
    _results json[] := array_fill(NULL::json, ARRAY[json_array_length(_calls)]);
    _ended json[];
    _queued text[];
    _wake text[];
    _events text[];
    _changes counts[];
    _freed text[];
    _work boolean := false;
BEGIN
    -- A signal of one of these names is either committed before it is looked for below, or sees the wait.
    PERFORM _lock('signal ' || name, false) FROM (
        SELECT DISTINCT json_object_keys(signals) AS name FROM json_to_recordset(_calls) AS (signals json) ORDER BY 1
    ) AS sorted;
    FOR _call IN SELECT * FROM ROWS FROM (json_to_recordset(_calls) AS (
        id text, revision integer, token text, status text, message text, detail text, expires_at float8,
        now float8, due_at float8, signals json, errored boolean
    )) WITH ORDINALITY ORDER BY id COLLATE "C", ordinality LOOP
        SELECT status, tool, owner_digest, revision, token, job, attempts, crashes, signals INTO _old
        FROM tasks WHERE id = _call.id FOR UPDATE;
        CONTINUE WHEN NOT FOUND OR _old.revision <> _call.revision
            OR (_call.token IS NOT NULL AND _old.token IS DISTINCT FROM _call.token);
        _working := _call.status = 'working';
        _crashes := CASE WHEN finished(_old.status) AND NOT finished(_call.status) THEN 0 ELSE _old.crashes END;
        UPDATE tasks SET
            status = _call.status, message = _call.message, detail = _call.detail, expires_at = _call.expires_at,
            updated_at = _call.now, revision = revision + 1, due_at = _call.due_at, signals = _call.signals,
            errored = _call.errored, crashes = _crashes,
            token = CASE WHEN _working THEN token END, job = CASE WHEN _working THEN job END,
            free_at = CASE WHEN _working THEN coalesce(free_at, clock()) END,
            turn = CASE WHEN _working THEN coalesce(turn, _first_turn(tool)) END
        WHERE id = _call.id;
        _events := _events || ('task ' || _call.id);

        IF _old.status <> _call.status THEN
            _changes := _changes || (
                _old.owner_digest, _working::integer - (_old.status = 'working')::integer,
                parked(_call.status)::integer - parked(_old.status)::integer
            )::counts;
            IF _working THEN
                _queued := _queued || _call.id;
                _work := true;
            ELSIF _old.status = 'working' THEN
                _ended := _ended || json_build_array(_call.id, _old.job);
                IF _old.token IS NOT NULL THEN
                    _freed := array_remove(_freed, _old.tool) || _old.tool;
                END IF;
            END IF;
        END IF;

        _woken := coalesce(_call.due_at <= clock(), false);
        IF _old.signals IS NOT NULL THEN
            DELETE FROM waits WHERE task = _call.id;
        END IF;
        IF _call.signals IS NOT NULL THEN
            INSERT INTO waits SELECT key, value::bigint, _call.id FROM json_each_text(_call.signals);
            _woken := _woken OR EXISTS (
                SELECT FROM json_each_text(_call.signals) WHERE (_next_signal(key, value::bigint)).number > 0
            );
        END IF;
        IF _woken THEN
            _wake := _wake || _call.id;
        END IF;
        _results[_call.ordinality] := json_build_array(_old.attempts, _crashes, _woken);
    END LOOP;
    -- A tool's next task may have been waiting for a slot.
    _work := _work OR EXISTS (SELECT FROM unnest(_freed) AS tool WHERE _has_ready(tool));
    PERFORM _count_tasks(_changes), _send(_events || CASE WHEN _work THEN ARRAY['work '] END);
    RETURN _with_jobs(to_json(_results), _ended, _queued || _wake(_wake));
END $$;

-- The tasks are parked and locked. Each owner's take turns from the head of the queue.
CREATE FUNCTION _wake(_ids text[]) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    _task record;
    _tool text;
    _turn bigint;
    _changes counts[];
BEGIN
    IF cardinality(_ids) > 0 THEN
        FOR _task IN
            SELECT id, owner_digest, row_number() OVER (PARTITION BY owner_digest, tool ORDER BY created_at) AS place,
                tool
            FROM tasks WHERE id = ANY (_ids) ORDER BY tool, created_at
        LOOP
            IF _tool IS DISTINCT FROM _task.tool THEN
                _tool := _task.tool;
                _turn := _first_turn(_tool);
            END IF;
            UPDATE tasks SET
                status = 'working', message = NULL, expires_at = NULL, due_at = NULL, signals = NULL,
                updated_at = clock(), revision = revision + 1, free_at = clock(),
                turn = _turn + _task.place - 1
            WHERE id = _task.id;
            _changes := _changes || (_task.owner_digest, 1, -1)::counts;
        END LOOP;
        DELETE FROM waits WHERE task = ANY (_ids);
        PERFORM _count_tasks(_changes), _send(ARRAY(SELECT 'task ' || unnest(_ids)) || ARRAY['work ']);
    END IF;
    RETURN _ids;
END $$;

-- A batch of those that wait for the signal. `wake_due` goes on with the rest.
CREATE FUNCTION _wake_waiting(_name text, _number bigint) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    _found text[] := ARRAY(SELECT task FROM waits WHERE name = _name AND taken < _number LIMIT 500);
    _more boolean := cardinality(_found) = 500;
BEGIN
    UPDATE signals SET waking = _more WHERE name = _name AND number = _number AND waking IS DISTINCT FROM _more;
    RETURN _wake(ARRAY(
        SELECT id FROM tasks WHERE id = ANY (_found) AND (signals ->> _name)::bigint < _number
        ORDER BY id FOR UPDATE
    ));
END $$;

CREATE FUNCTION any_due() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM tasks WHERE due_at <= clock()) OR EXISTS (SELECT FROM signals WHERE waking);
END $$;

-- Gives how many it woke.
CREATE FUNCTION wake_due() RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _signal record;
    _woken text[];
BEGIN
    SELECT name, number INTO _signal FROM signals WHERE waking LIMIT 1 FOR UPDATE SKIP LOCKED;
    IF FOUND THEN
        _woken := _wake_waiting(_signal.name, _signal.number);
    END IF;
    _woken := _woken || _wake(ARRAY(
        SELECT id FROM tasks WHERE due_at <= clock() ORDER BY due_at LIMIT 500 FOR UPDATE SKIP LOCKED
    ));
    RETURN _with_jobs(to_json(cardinality(_woken)), NULL, _woken);
END $$;

-- Gives 'added', 'exists' or 'full'. The lock makes a name's numbers commit in order.
CREATE FUNCTION add_signal(_name text, _key text, _value text, _ttl float8, _limit bigint) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    _digest bytea := digest(_name || ' ' || _key);
    _number bigint;
BEGIN
    PERFORM _lock('signal ' || _name, true);
    IF (SELECT expires_at FROM signals WHERE key_digest = _digest) > clock() THEN
        RETURN _with_jobs('"exists"', NULL, NULL);
    END IF;
    DELETE FROM signals WHERE key_digest = _digest;
    IF NOT FOUND THEN
        IF (_read_count('signals')).active >= _limit THEN
            RETURN _with_jobs('"full"', NULL, NULL);
        END IF;
        PERFORM _add_count('signals', 1, 0);
    END IF;
    INSERT INTO signals (name, key_digest, expires_at, value) VALUES (_name, _digest, after(_ttl), _value)
    RETURNING number INTO _number;
    PERFORM _send(ARRAY['signal ' || _name]);
    RETURN _with_jobs('"added"', NULL, _wake_waiting(_name, _number));
END $$;

CREATE FUNCTION _next_signal(_name text, _after bigint, OUT _signal signals) LANGUAGE plpgsql AS $$
BEGIN
    SELECT * INTO _signal FROM signals WHERE name = _name AND number > _after AND expires_at > clock()
    ORDER BY number LIMIT 1;
END $$;

CREATE FUNCTION next_signal(_name text, _after bigint) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT json_build_array(number, value) FROM _next_signal(_name, _after) WHERE number > 0);
END $$;

-- Each owner and status is one short walk down an index, and the walks are merged.
CREATE FUNCTION find_tasks(
    _owners text[], _statuses text[], _tool text, _failed boolean, _since float8, _at float8, _id text,
    _limit bigint, _max_bytes bigint, OUT _page json
) LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format($query$
        SELECT to_json(ARRAY(SELECT (SELECT _task_json(t, $8) FROM tasks t WHERE id = newest.id) FROM (
            SELECT page.* FROM unnest($1) AS o, unnest($2) AS s, LATERAL (
                SELECT created_at, id FROM tasks t
                WHERE status COLLATE "POSIX" = s AND created_at >= $4 AND (created_at, id COLLATE "POSIX") < ($5, $6)
                    AND present(t) %s
                ORDER BY created_at DESC, id COLLATE "POSIX" DESC LIMIT $7
            ) AS page ORDER BY created_at DESC, id DESC LIMIT $7
        ) AS newest))$query$,
        concat(
            CASE WHEN _owners IS NOT NULL THEN ' AND owner_digest = digest(o)' END,
            CASE WHEN _tool IS NOT NULL THEN ' AND tool COLLATE "POSIX" = $3' END,
            CASE WHEN _failed THEN ' AND (status = ''failed'' OR errored)' END
        )
    ) INTO _page USING coalesce(_owners, '{""}'), _statuses, _tool, _since, _at, _id, _limit, _max_bytes;
END $$;

CREATE FUNCTION find_overdue(_limit bigint) RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT id FROM tasks WHERE status = 'input_required' AND expires_at <= clock()
        ORDER BY expires_at LIMIT _limit
    );
END $$;
