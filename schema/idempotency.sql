-- Idempotency keys and the responses that answer their retries.

CREATE FUNCTION pglimit.idempotency_commit_synchronously() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    -- A key must survive a crash. Every setting but off already waits for the local disk.
    IF current_setting('synchronous_commit') = 'off' THEN
        SET LOCAL synchronous_commit = on;
    END IF;
END
$$;

CREATE FUNCTION pglimit.idempotency_bound_transaction(timeout interval) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    setting text;
BEGIN
    -- An instance that vanishes without closing its connection would hold its
    -- key until TCP gives up. If the application has a shorter timeout, that is kept.
    FOREACH setting IN ARRAY ARRAY['idle_in_transaction_session_timeout', 'statement_timeout'] LOOP
        IF current_setting(setting)::interval NOT BETWEEN interval '1 ms' AND timeout THEN
            PERFORM set_config(setting, ceil(extract(epoch FROM timeout) * 1000)::text, true);
        END IF;
    END LOOP;
END
$$;

CREATE FUNCTION pglimit.idempotency_claim_v1(
    key_id bytea, request bytea, timeout interval, retention interval,
    OUT state text, OUT stored bytea)
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off
AS $$
DECLARE
    moment  timestamptz := pglimit.clock();
    earlier pglimit.idempotency_keys;
BEGIN
    PERFORM pglimit.idempotency_commit_synchronously();
    PERFORM pglimit.idempotency_bound_transaction(timeout);

    -- An insert would wait for another transaction's uncommitted claim. The advisory
    -- lock detects that claim without waiting, and is released when its transaction ends.
    IF pg_try_advisory_xact_lock(('x' || left(encode(key_id, 'hex'), 16))::bit(64)::bigint) THEN
        INSERT INTO pglimit.idempotency_keys AS k (id, fingerprint, running_until, expires_at)
        VALUES (key_id, request, moment + timeout, moment + retention)
        ON CONFLICT (id) DO UPDATE
            SET fingerprint   = excluded.fingerprint,
                running_until = excluded.running_until,
                expires_at    = excluded.expires_at,
                response      = NULL
            WHERE k.expires_at <= moment;
        IF FOUND THEN
            state := 'claimed';
            RETURN;
        END IF;
    END IF;

    SELECT * INTO earlier FROM pglimit.idempotency_keys k WHERE k.id = key_id AND k.expires_at > moment;
    state := CASE
        WHEN NOT FOUND                      THEN 'in flight'
        WHEN earlier.fingerprint <> request THEN 'reused'
        WHEN earlier.response IS NOT NULL   THEN 'finished'
        WHEN earlier.running_until > moment THEN 'in flight'
        ELSE 'unknown'
    END;
    IF state = 'finished' THEN
        stored := earlier.response;
    END IF;
END
$$;

COMMENT ON FUNCTION pglimit.idempotency_claim_v1 IS
    'Takes a free or expired key for the calling transaction, or says what became of its first request.';

CREATE FUNCTION pglimit.idempotency_finish_v1(key_id bytea, request bytea, stored bytea) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off
AS $$
BEGIN
    PERFORM pglimit.idempotency_commit_synchronously();
    UPDATE pglimit.idempotency_keys k
    SET response = stored, running_until = NULL
    WHERE k.id = key_id AND k.fingerprint = request AND k.running_until IS NOT NULL;
END
$$;

COMMENT ON FUNCTION pglimit.idempotency_finish_v1 IS
    'Records the response to a claimed key, or with NULL that its outcome is unknown.';

CREATE FUNCTION pglimit.idempotency_release_v1(key_id bytea, request bytea) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off
AS $$
BEGIN
    PERFORM pglimit.idempotency_commit_synchronously();
    DELETE FROM pglimit.idempotency_keys k
    WHERE k.id = key_id AND k.fingerprint = request AND k.running_until IS NOT NULL;
END
$$;

COMMENT ON FUNCTION pglimit.idempotency_release_v1 IS
    'Frees a claimed key whose request was turned away before it did anything.';

CREATE FUNCTION pglimit.idempotency_sweep_v1(batch integer, OUT deleted integer)
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off
AS $$
DECLARE
    moment timestamptz := pglimit.clock();
BEGIN
    DELETE FROM pglimit.idempotency_keys
    WHERE id = ANY (ARRAY(
        SELECT id FROM pglimit.idempotency_keys
        WHERE expires_at <= moment
        ORDER BY expires_at
        LIMIT batch
        FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS deleted = ROW_COUNT;
END
$$;

COMMENT ON FUNCTION pglimit.idempotency_sweep_v1 IS
    'Deletes up to a batch of expired keys, and waits for none.';
