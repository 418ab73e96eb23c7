-- Blocks, which deny a key or a workspace under every policy.

-- Of the blocks in force on a key and on its workspace, returns the one that ends last, or NULLs.
CREATE FUNCTION pglimit.longest_block(p_key text, p_workspace text, p_at timestamptz) RETURNS pglimit.blocks
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT b FROM pglimit.blocks b
            WHERE (b.key = p_key OR b.workspace = p_workspace) AND (b.expires_at IS NULL OR b.expires_at > p_at)
            ORDER BY b.expires_at DESC NULLS FIRST, b.key NULLS LAST LIMIT 1);
END $$;

CREATE FUNCTION pglimit.warn_of_block(p_key text, p_workspace text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    b pglimit.blocks := pglimit.longest_block(p_key, coalesce(p_workspace, pglimit.last_workspace(p_key)), pglimit.clock());
BEGIN
    IF b.id IS NOT NULL THEN
        RAISE WARNING '% is still denied everything, by the block of %',
            pglimit.subject_in_words(p_key, p_workspace), pglimit.subject_in_words(b.key, b.workspace)
            USING HINT = 'pglimit.unblock lifts that.';
    END IF;
END $$;

CREATE FUNCTION pglimit.clean_block() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT pglimit.is_restoring() THEN
        SELECT * INTO NEW.key, NEW.workspace FROM pglimit.read_subject(NEW.key, NEW.workspace);
        NEW.reason := pglimit.trimmed(NEW.reason);
        PERFORM pglimit.check_expiry('expires_at', NEW.expires_at, 'block of ' || pglimit.subject_in_words(NEW.key, NEW.workspace));
    END IF;
    RETURN NEW;
END $$;

CREATE TRIGGER clean BEFORE INSERT OR UPDATE ON pglimit.blocks
FOR EACH ROW EXECUTE FUNCTION pglimit.clean_block();

-- Adds a subject's block, or replaces the one it has.
CREATE FUNCTION pglimit.put_block(p_key text, p_workspace text, p_expires_at timestamptz, p_reason text) RETURNS pglimit.blocks
LANGUAGE plpgsql AS $$
DECLARE
    b pglimit.blocks;
BEGIN
    -- ON CONFLICT names one index, and each kind of subject has its own.
    EXECUTE format(
        'INSERT INTO pglimit.blocks (%1$I, expires_at, reason) VALUES ($1, $2, $3)
         ON CONFLICT (%1$I) WHERE %1$I IS NOT NULL DO UPDATE SET (expires_at, reason) = (excluded.expires_at, excluded.reason)
         RETURNING *',
        CASE WHEN p_key IS NOT NULL THEN 'key' ELSE 'workspace' END)
    INTO b USING coalesce(p_key, p_workspace), p_expires_at, p_reason;
    RETURN b;
END $$;

-- expires_at takes any type, for the same reason as in set_limit.
CREATE FUNCTION pglimit.block(
    key text DEFAULT NULL, expires_at anycompatible DEFAULT NULL::text, reason text DEFAULT NULL, workspace text DEFAULT NULL)
RETURNS SETOF pglimit.blocks
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET datestyle = ISO
SET lock_timeout = '2s' AS $$
DECLARE
    v_subject record         := pglimit.read_subject(key, workspace);
    v_old     pglimit.blocks := pglimit.longest_block(v_subject.key, v_subject.workspace, pglimit.clock());
    v_new     pglimit.blocks;
BEGIN
    v_new := pglimit.put_block(v_subject.key, v_subject.workspace, pglimit.read_expiry(format('%s', expires_at), NULL), reason);
    IF v_old.id IS NOT NULL AND v_new.expires_at < coalesce(v_old.expires_at, 'infinity') THEN
        RAISE WARNING 'this shortens the block of %, which had %', pglimit.subject_in_words(v_new.key, v_new.workspace),
            coalesce('its end on ' || pglimit.time_in_words(v_old.expires_at), 'no end');
    END IF;
    PERFORM pglimit.warn_of_no_traffic(v_new.key, v_new.workspace, NULL);
    RETURN NEXT v_new;
END $$;
COMMENT ON FUNCTION pglimit.block IS 'Denies a key, or a workspace with all its keys, under every policy, until expires_at or unblock. Returns the block.';

CREATE FUNCTION pglimit.unblock(key text DEFAULT NULL, workspace text DEFAULT NULL) RETURNS SETOF pglimit.blocks
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET lock_timeout = '2s' AS $$
DECLARE
    v_subject record := pglimit.read_subject(key, workspace);
BEGIN
    RETURN QUERY DELETE FROM pglimit.blocks b WHERE b.key = v_subject.key OR b.workspace = v_subject.workspace RETURNING b.*;
    IF NOT FOUND THEN
        RAISE WARNING '% has no block to lift', pglimit.subject_in_words(v_subject.key, v_subject.workspace)
            USING HINT = 'pglimit.blocks lists them all.';
    END IF;
    PERFORM pglimit.warn_of_block(v_subject.key, v_subject.workspace);
END $$;
COMMENT ON FUNCTION pglimit.unblock IS 'Lifts the block of a key or a workspace, and returns it.';

CREATE FUNCTION pglimit.record_block_step(p_action text, p_old pglimit.blocks, p_new pglimit.blocks) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    v_either pglimit.blocks := coalesce(p_new, p_old);
BEGIN
    INSERT INTO pglimit.override_history (change_id, action, key, workspace, old_expires_at, new_expires_at, old_reason, new_reason)
    VALUES (pglimit.current_change(), p_action, v_either.key, v_either.workspace,
            p_old.expires_at, p_new.expires_at, p_old.reason, p_new.reason);
END $$;

CREATE FUNCTION pglimit.record_block() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF pglimit.is_restoring() THEN
        RETURN NULL;
    ELSIF TG_OP = 'TRUNCATE' THEN
        PERFORM pglimit.record_block_step('delete', b, NULL) FROM pglimit.blocks b;
    ELSIF TG_OP = 'UPDATE' AND (OLD.key, OLD.workspace) IS DISTINCT FROM (NEW.key, NEW.workspace) THEN
        PERFORM pglimit.record_block_step('delete', OLD, NULL);
        PERFORM pglimit.record_block_step('insert', NULL, NEW);
    ELSIF OLD IS DISTINCT FROM NEW THEN
        PERFORM pglimit.record_block_step(lower(TG_OP COLLATE "C"), OLD, NEW);
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER record AFTER INSERT OR UPDATE OR DELETE ON pglimit.blocks
FOR EACH ROW EXECUTE FUNCTION pglimit.record_block();
CREATE TRIGGER record_truncate BEFORE TRUNCATE ON pglimit.blocks
FOR EACH STATEMENT EXECUTE FUNCTION pglimit.record_block();

-- Reverses one step of the history, or returns false if the block has been changed since.
CREATE FUNCTION pglimit.undo_block_step(h pglimit.override_history) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := pglimit.clock();
    b     pglimit.blocks;
BEGIN
    PERFORM FROM pglimit.blocks WHERE key = h.key OR workspace = h.workspace FOR UPDATE;
    b := pglimit.longest_block(h.key, h.workspace, v_now);
    IF (b.id IS NOT NULL) <> pglimit.leaves_in_force(h, v_now)
       OR b.id IS NOT NULL AND (b.expires_at, b.reason) IS DISTINCT FROM (h.new_expires_at, h.new_reason)
       OR pglimit.is_superseded(h, v_now) THEN
        RETURN false;
    ELSIF pglimit.found_in_force(h, v_now) THEN
        PERFORM pglimit.put_block(h.key, h.workspace, h.old_expires_at, h.old_reason);
    ELSE
        DELETE FROM pglimit.blocks WHERE id = b.id;
    END IF;
    RETURN true;
END $$;
