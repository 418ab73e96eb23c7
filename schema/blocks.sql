-- Blocks, which deny a key or a workspace under every policy.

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
