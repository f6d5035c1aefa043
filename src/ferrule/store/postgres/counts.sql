-- The counts behind the limits on tasks and signals.

CREATE FUNCTION _add_count(_name bytea, _active bigint, _parked bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _row record;
BEGIN
    IF _active = 0 AND _parked = 0 THEN
        RETURN;
    END IF;
    SELECT ctid, active + _active AS active, parked + _parked AS parked INTO _row
    FROM counts WHERE name = _name LIMIT 1 FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        INSERT INTO counts VALUES (_name, _active, _parked);
    ELSIF _row.active = 0 AND _row.parked = 0 THEN
        DELETE FROM counts WHERE ctid = _row.ctid;
    ELSE
        UPDATE counts SET active = _row.active, parked = _row.parked WHERE ctid = _row.ctid;
    END IF;
END $$;

-- Takes one element for each change of a task, and counts them for the owners and for the app.
CREATE FUNCTION _count_tasks(_changes counts[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF cardinality(_changes) > 0 THEN
        PERFORM _add_count(coalesce(name, 'tasks'), sum(active)::bigint, sum(parked)::bigint)
        FROM unnest(_changes) GROUP BY ROLLUP (name);
    END IF;
END $$;

CREATE FUNCTION _read_count(_name bytea, OUT _count counts) LANGUAGE plpgsql STABLE AS $$
BEGIN
    SELECT _name, coalesce(sum(active), 0), coalesce(sum(parked), 0) INTO _count FROM counts WHERE name = _name;
END $$;

-- Creations that are not committed cannot be counted. One that takes under a sixteenth of the room left goes
-- ahead beside the others. A larger one waits until it is alone, so that the limit holds.
CREATE FUNCTION _admit(_name bytea, _wanted bigint, _limit bigint, _with_parked boolean) RETURNS counts
LANGUAGE plpgsql AS $$
DECLARE
    _count counts := _read_count(_name);
    _room bigint := _limit - _count.active - _count.parked * _with_parked::integer;
BEGIN
    IF _room <= 0 THEN
        RETURN _count;
    END IF;
    PERFORM _lock('limit ' || _name::text, _room < _wanted * 16);
    RETURN _read_count(_name);
END $$;

-- Until the transaction ends.
CREATE FUNCTION _lock(_name text, _alone boolean) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _key bigint := hashtextextended(current_schema() || ' ' || _name, 0);
BEGIN
    IF _alone THEN
        PERFORM pg_advisory_xact_lock(_key);
    ELSE
        PERFORM pg_advisory_xact_lock_shared(_key);
    END IF;
END $$;

-- Writers that overlapped leave rows that add up to nothing.
CREATE FUNCTION _delete_empty_counts() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _name bytea;
    _left record;
BEGIN
    FOR _name IN SELECT name FROM counts GROUP BY name HAVING sum(active) = 0 AND sum(parked) = 0 LIMIT 5000 LOOP
        WITH gone AS (
            DELETE FROM counts
            WHERE ctid = ANY (ARRAY(SELECT ctid FROM counts WHERE name = _name FOR UPDATE SKIP LOCKED))
            RETURNING *
        ) SELECT coalesce(sum(active), 0)::bigint AS active, coalesce(sum(parked), 0)::bigint AS parked
        INTO _left FROM gone;
        PERFORM _add_count(_name, _left.active, _left.parked);
    END LOOP;
END $$;
