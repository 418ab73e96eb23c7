-- Clearing counters.

-- Never waits: the reset of a counter that is in use stays for the next call.
-- These locks come out of order, so a call can meet its lock timeout and be resent.
CREATE FUNCTION pglimit.apply_resets() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    r pglimit.resets;
BEGIN
    FOR r IN SELECT * FROM pglimit.resets ORDER BY id LIMIT 1000 FOR UPDATE SKIP LOCKED LOOP
        PERFORM FROM pglimit.counters c WHERE (c.key, c.meter) = (r.key, r.meter) FOR UPDATE SKIP LOCKED;
        IF FOUND THEN
            DELETE FROM pglimit.counters c WHERE (c.key, c.meter) = (r.key, r.meter);
        ELSIF EXISTS (SELECT FROM pglimit.counters c WHERE (c.key, c.meter) = (r.key, r.meter)) THEN
            CONTINUE;
        END IF;
        DELETE FROM pglimit.resets WHERE id = r.id;
    END LOOP;
END $$;

-- Clears counters, which arrive in the order that decisions lock them in. Without
-- p_wait it only asks for that, as is right for a counter that someone holds.
CREATE FUNCTION pglimit.reset_v1(p_lock_timeout text, p_keys text[], p_meters text[], p_wait boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off
SET jit = off AS $$
BEGIN
    PERFORM pglimit.begin_call(p_lock_timeout);
    IF p_wait THEN
        FOR n IN 1 .. cardinality(p_keys) LOOP
            DELETE FROM pglimit.counters WHERE (key, meter) = (p_keys[n], p_meters[n]);
        END LOOP;
    ELSE
        INSERT INTO pglimit.resets (key, meter) SELECT * FROM unnest(p_keys, p_meters);
    END IF;
END $$;

-- Only queues the resets, so an open transaction holds no counter.
CREATE FUNCTION pglimit.reset_usage(key text DEFAULT NULL, policy text DEFAULT NULL, workspace text DEFAULT NULL) RETURNS integer
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_custom_plan
SET jit = off AS $$
DECLARE
    v_subject record := pglimit.read_subject(key, workspace);
    v_policy  text   := CASE WHEN policy IS NOT NULL THEN (pglimit.read_policy(policy)).name END;
    v_cleared integer;
BEGIN
    INSERT INTO pglimit.resets (key, meter)
    SELECT c.key, c.meter FROM pglimit.live_counters c
    WHERE (c.key = v_subject.key AND c.per = 'key'
           OR v_subject.workspace = CASE c.per WHEN 'key' THEN c.workspace ELSE c.key END)
      AND (v_policy IS NULL OR c.policy = v_policy);
    GET DIAGNOSTICS v_cleared = ROW_COUNT;
    IF v_cleared = 0 THEN
        RAISE WARNING '% has no usage to reset', pglimit.subject_in_words(v_subject.key, v_subject.workspace)
            USING HINT = 'Check the spelling, and look in pglimit.denials for the policy that denies it.';
    END IF;
    RETURN v_cleared;
END $$;
COMMENT ON FUNCTION pglimit.reset_usage IS 'Clears what a key has used, or a workspace with its keys and bursts, under one policy or all. Returns how many counters that is.';
