-- However an override is edited, the edit works or says why not.

-- The plan is pinned: one made for an empty table would scan it for each row of a load.
CREATE FUNCTION pglimit.clean_override() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off
SET jit = off AS $$
DECLARE
    v_now    timestamptz := pglimit.clock();
    v_policy pglimit.policies;
BEGIN
    -- A grid editor sends NULL for an empty cell, and a made-up id would collide later.
    IF TG_OP = 'INSERT' AND (NEW.id <= pg_sequence_last_value('pglimit.overrides_id_seq')) IS NOT TRUE THEN
        NEW.id := nextval('pglimit.overrides_id_seq');
    ELSIF TG_OP = 'UPDATE' AND NEW.id IS DISTINCT FROM OLD.id THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('the id of override %s cannot change', OLD.id),
            HINT    = 'The history refers to it. Leave that column as it is.';
    END IF;

    SELECT * INTO NEW.key, NEW.workspace FROM pglimit.read_subject(NEW.key, NEW.workspace);
    v_policy   := pglimit.read_policy(NEW.policy);
    NEW.policy := v_policy.name;
    NEW.reason := pglimit.trimmed(NEW.reason);

    IF NEW.key IS NOT NULL AND v_policy.per = 'workspace' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('policy "%s" counts whole workspaces, so key "%s" cannot have a limit of its own', NEW.policy, NEW.key),
            HINT    = 'Give the key''s workspace instead of the key.';
    ELSIF NEW.max_requests IS NULL OR NEW.max_requests < 0 THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('max_requests is %s, must be from 0 to 2147483647', coalesce(NEW.max_requests::text, 'missing')),
            HINT    = '0 stops the caller, and there is no unlimited. Delete the override to return to the usual limit.';
    ELSIF NOT isfinite(NEW.expires_at) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('expires_at is %s', NEW.expires_at),
            HINT    = 'Leave it NULL for an override that never ends.';
    ELSIF NEW.expires_at <= v_now AND (NEW.max_requests, NEW.expires_at) IS DISTINCT FROM (OLD.max_requests, OLD.expires_at) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('expires_at is in the past (%s), so this override of %s would do nothing',
                             pglimit.time_in_words(NEW.expires_at), pglimit.subject_in_words(NEW.key, NEW.workspace)),
            HINT    = format('It is now %s. Give a later time, or delete the override to end it.', pglimit.time_in_words(v_now));
    END IF;

    -- An expired override makes way for the next temporary one.
    IF NEW.expires_at IS NOT NULL THEN
        DELETE FROM pglimit.overrides o
        WHERE (o.key = NEW.key OR o.workspace = NEW.workspace) AND o.policy = NEW.policy
          AND o.expires_at <= v_now AND o.id <> NEW.id;
    END IF;
    RETURN NEW;
END $$;

CREATE TRIGGER clean BEFORE INSERT OR UPDATE ON pglimit.overrides
FOR EACH ROW EXECUTE FUNCTION pglimit.clean_override();

-- PostgreSQL reads '03/04/2030' by the session's date style and zone before any
-- trigger runs, so only the statement's text shows what was typed. A quoted date
-- there that gave one of the new expiries has to pass read_expiry. Parameters and
-- COPY data are out of sight, so each expiry is also read back in words.
CREATE FUNCTION pglimit.confirm_expiries() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_expiries timestamptz[] := ARRAY(SELECT DISTINCT expires_at FROM edited WHERE expires_at IS NOT NULL ORDER BY 1);
    v_callers  text;
    v_literal  text;
    v_at       timestamptz;
BEGIN
    -- pglimit's own functions have read their input, and return the expiries.
    GET DIAGNOSTICS v_callers = PG_CONTEXT;
    IF v_expiries = '{}' OR v_callers ~ '\m(put_override|undo_step)\(' THEN
        RETURN NULL;
    END IF;

    -- Whatever stands between two quotes counts, since an apostrophe in a comment has no partner.
    FOR v_literal IN
        SELECT DISTINCT piece
        FROM (SELECT piece, lead(piece, 1, '') OVER (ORDER BY n) AS next
              FROM string_to_table(current_query(), '''') WITH ORDINALITY AS p (piece, n)) AS pieces
        WHERE piece ~ '\d' AND length(piece) BETWEEN 6 AND 64 AND next !~* '^(::\w+)?\s+AT\s+TIME\s+ZONE'
    LOOP
        BEGIN
            v_at := v_literal;
        EXCEPTION WHEN data_exception THEN
            CONTINUE;
        END;
        IF v_expiries[width_bucket(v_at, v_expiries)] = v_at THEN
            PERFORM pglimit.read_expiry(v_literal, NULL);
        END IF;
    END LOOP;

    FOREACH v_at IN ARRAY v_expiries[:20] LOOP
        RAISE NOTICE 'expires on %', pglimit.time_in_words(v_at);
    END LOOP;
    IF cardinality(v_expiries) > 20 THEN
        RAISE NOTICE 'and at % later times, up to %',
            cardinality(v_expiries) - 20, pglimit.time_in_words(v_expiries[cardinality(v_expiries)]);
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER confirm_inserted_expiries AFTER INSERT ON pglimit.overrides REFERENCING NEW TABLE AS edited
FOR EACH STATEMENT EXECUTE FUNCTION pglimit.confirm_expiries();
CREATE TRIGGER confirm_updated_expiries AFTER UPDATE ON pglimit.overrides REFERENCING NEW TABLE AS edited
FOR EACH STATEMENT EXECUTE FUNCTION pglimit.confirm_expiries();
