-- Records, runs, journals, events and the sweep. Parameters start with an underscore.

CREATE FUNCTION get_record(_space text, _key bytea) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT value FROM records WHERE space = _space AND key_digest = _key AND expires_at > clock());
END $$;

CREATE FUNCTION add_record(_space text, _key bytea, _value text, _ttl float8) RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO records AS r VALUES (_space, _key, _value, after(_ttl))
    ON CONFLICT (space, key_digest) DO UPDATE SET value = _value, expires_at = after(_ttl)
    WHERE r.expires_at <= clock();
    RETURN (SELECT value FROM records WHERE space = _space AND key_digest = _key);
END $$;

CREATE FUNCTION swap_record(_space text, _key bytea, _old text, _new text, _ttl float8) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE records SET value = _new, expires_at = after(_ttl)
    WHERE space = _space AND key_digest = _key AND value = _old AND expires_at > clock();
    RETURN FOUND;
END $$;

CREATE FUNCTION take_record(_space text, _key bytea, OUT _value text) LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM records WHERE space = _space AND key_digest = _key AND expires_at > clock()
    RETURNING value INTO _value;
END $$;

CREATE FUNCTION increment(_space text, _key bytea, _ttl float8, OUT _count bigint) LANGUAGE plpgsql AS $$
BEGIN
    SET LOCAL synchronous_commit = off;
    INSERT INTO records AS r VALUES (_space, _key, '1', after(_ttl))
    ON CONFLICT (space, key_digest) DO UPDATE SET
        value = CASE WHEN r.expires_at > clock() THEN (r.value::bigint + 1)::text ELSE '1' END,
        expires_at = CASE WHEN r.expires_at > clock() THEN r.expires_at ELSE after(_ttl) END
    RETURNING value::bigint INTO _count;
END $$;

CREATE FUNCTION count_records(_space text) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT count(*) FROM records WHERE space = _space AND expires_at > clock());
END $$;

CREATE FUNCTION lease_run(_id text, _seconds float8, _ttl float8, OUT _token text) LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM runs WHERE id = _id AND greatest(leased_until, kept_until) <= clock();
    IF FOUND THEN
        DELETE FROM journals WHERE id = _id;
    END IF;
    INSERT INTO runs AS r VALUES (_id, gen_random_uuid(), after(_seconds), after(_ttl))
    ON CONFLICT (id) DO UPDATE SET
        token = excluded.token,
        leased_until = excluded.leased_until,
        kept_until = greatest(r.kept_until, excluded.kept_until)
    WHERE r.token IS NULL OR r.leased_until <= clock()
    RETURNING token INTO _token;
END $$;

-- Each entry as [key, size, value], in order. The values past `_max_bytes` in all are null.
CREATE FUNCTION list_entries(_id text, _max_bytes bigint) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT json_agg(json_build_array(key, size, CASE WHEN total <= _max_bytes THEN value END))
        FROM (
            SELECT key, value, octet_length(value) AS size,
                sum(octet_length(value)) OVER (ORDER BY position) AS total
            FROM journals WHERE id = _id ORDER BY position
        ) AS entries
    );
END $$;

CREATE FUNCTION read_entries(_id text, _keys text[]) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT json_object_agg(wanted, (SELECT value FROM journals WHERE id = _id AND key_digest = digest(wanted)))
        FROM unnest(_keys) AS wanted
    );
END $$;

CREATE FUNCTION _write_journal(_id text, _keys text[], _values text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO journals (id, key_digest, key, value)
    SELECT _id, digest(key), key, value FROM unnest(_keys, _values) AS entry(key, value)
    ON CONFLICT DO NOTHING;
END $$;

-- The row stays locked until the entries are in, so a successor's journal has them or they are refused.
CREATE FUNCTION append(_id text, _token text, _keys text[], _values text[]) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    _crashes integer;
BEGIN
    SELECT crashes INTO _crashes FROM tasks WHERE id = _id AND token IS NOT DISTINCT FROM _token FOR UPDATE;
    IF _crashes > 0 THEN
        UPDATE tasks SET crashes = 0 WHERE id = _id;
    ELSIF _crashes IS NULL THEN
        PERFORM FROM runs
        WHERE id = _id AND token = _token AND greatest(leased_until, kept_until) > clock() FOR UPDATE;
        IF NOT FOUND THEN
            RETURN false;
        END IF;
    END IF;
    PERFORM _write_journal(_id, _keys, _values);
    RETURN true;
END $$;

CREATE FUNCTION append_all(_calls json) RETURNS boolean[] LANGUAGE plpgsql AS $$
DECLARE
    _call record;
    _held boolean[] := array_fill(false, ARRAY[json_array_length(_calls)]);
BEGIN
    FOR _call IN
        SELECT * FROM ROWS FROM (json_to_recordset(_calls) AS (id text, token text, keys text[], entries text[]))
        WITH ORDINALITY ORDER BY id COLLATE "C", ordinality
    LOOP
        _held[_call.ordinality] := append(_call.id, _call.token, _call.keys, _call.entries);
    END LOOP;
    RETURN _held;
END $$;

CREATE FUNCTION _send(_payloads text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF cardinality(_payloads) > 0 THEN
        INSERT INTO events (payloads) VALUES (_payloads);
    END IF;
END $$;

CREATE FUNCTION publish(_payload text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    SET LOCAL synchronous_commit = off;
    PERFORM _send(ARRAY[_payload]);
END $$;

-- The events of the transactions that `_seen` did not see, as [snapshot, time, payloads]. The payloads are
-- null if some may be gone: they are kept for a minute, and a restored database numbers its writers anew.
CREATE FUNCTION read_events(_seen pg_snapshot, _seen_at float8) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    _now pg_snapshot := pg_current_snapshot();
    _payloads text[];
BEGIN
    IF clock() - _seen_at < 30 AND pg_snapshot_xmax(_seen) <= pg_snapshot_xmax(_now) THEN
        _payloads := ARRAY(
            SELECT unnest(payloads) FROM (
                SELECT writer, payloads FROM events WHERE writer = ANY (ARRAY(SELECT pg_snapshot_xip(_seen)))
                UNION ALL SELECT writer, payloads FROM events WHERE writer >= pg_snapshot_xmax(_seen)
                ORDER BY writer
            ) AS unseen
        );
    END IF;
    RETURN json_build_array(_now, clock(), _payloads);
END $$;

CREATE FUNCTION check_writable() RETURNS integer LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM meta WHERE false;
    RETURN (SELECT format FROM meta);
END $$;

-- A long journal takes several batches, and its task or run goes with the last.
CREATE FUNCTION delete_expired(OUT _deleted bigint) LANGUAGE plpgsql AS $$
DECLARE
    _id text;
    _rows bigint;
    _budget bigint := 5000;
BEGIN
    WITH signal AS (
        DELETE FROM signals WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM signals WHERE expires_at <= clock() AND NOT waking
            ORDER BY expires_at LIMIT 1000 FOR UPDATE SKIP LOCKED
        )) RETURNING 1
    ), record AS (
        DELETE FROM records WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM records WHERE expires_at <= clock()
            ORDER BY expires_at LIMIT 1000 FOR UPDATE SKIP LOCKED
        )) RETURNING 1
    ), event AS (
        DELETE FROM events WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM events WHERE sent_at < now() - interval '1 minute'
            ORDER BY writer LIMIT 5000 FOR UPDATE SKIP LOCKED
        )) RETURNING 1
    ), logged AS (
        -- PgQueuer leaves the retention of its log to its user. A task's row has what Ferrule reports.
        DELETE FROM pgqueuer_log WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM pgqueuer_log ORDER BY id LIMIT 5000 FOR UPDATE SKIP LOCKED
        )) RETURNING 1
    )
    -- A busy fleet adds to the last two all the time, so only a full batch of them asks for another sweep.
    SELECT (SELECT count(*) FROM signal), (SELECT count(*) FROM record)
        + (SELECT count(*) / 5000 FROM event) + (SELECT count(*) / 5000 FROM logged)
    INTO _rows, _deleted;
    PERFORM _add_count('signals', -_rows, 0);
    _deleted := _deleted + _rows;
    FOREACH _id IN ARRAY ARRAY(
        SELECT id FROM tasks WHERE finished(status) AND expires_at <= clock()
        ORDER BY expires_at LIMIT 500 FOR UPDATE SKIP LOCKED
    ) || ARRAY(
        SELECT id FROM runs WHERE kept_until <= clock() AND leased_until <= clock()
        ORDER BY kept_until LIMIT 500 FOR UPDATE SKIP LOCKED
    ) LOOP
        DELETE FROM journals WHERE ctid = ANY (ARRAY(SELECT ctid FROM journals WHERE id = _id LIMIT _budget));
        GET DIAGNOSTICS _rows = ROW_COUNT;
        _budget := _budget - _rows;
        _deleted := _deleted + 1;
        EXIT WHEN _budget = 0;
        DELETE FROM tasks WHERE id = _id;
        DELETE FROM runs WHERE id = _id;
    END LOOP;
    IF _deleted = 0 THEN
        PERFORM _delete_empty_counts();
    END IF;
END $$;
