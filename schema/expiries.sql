-- Checks on the expiry of an override, a block or a suspension.

CREATE FUNCTION pglimit.check_expiry(p_column text, p_expires_at timestamptz, p_what text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := pglimit.clock();
BEGIN
    IF NOT isfinite(p_expires_at) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('%s is %s', p_column, p_expires_at),
            HINT    = 'Leave it NULL for no end.';
    ELSIF p_expires_at <= v_now THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('%s is in the past (%s), so this %s would do nothing', p_column, pglimit.time_in_words(p_expires_at), p_what),
            HINT    = format('It is now %s. Give a later time, or remove it to end it.', pglimit.time_in_words(v_now));
    END IF;
END $$;

-- PostgreSQL reads '03/04/2030' by the session's date style and zone before any
-- trigger runs, so only the statement's text shows what was typed. This function
-- finds the quoted dates in that text that produced the new expiries, and checks
-- them with read_expiry. It cannot see parameters or COPY data, so it also reports
-- each expiry in words, for the person to check.
CREATE FUNCTION pglimit.confirm_times(p_expiries timestamptz[]) RETURNS void
LANGUAGE plpgsql
SET standard_conforming_strings = on AS $$
DECLARE
    v_expiries timestamptz[] := ARRAY(SELECT DISTINCT at FROM unnest(p_expiries) AS at WHERE at IS NOT NULL ORDER BY 1);
    v_callers  text;
    v_literal  text;
    v_at       timestamptz;
BEGIN
    -- pglimit's own functions have already checked their input, and they return the expiries.
    GET DIAGNOSTICS v_callers = PG_CONTEXT;
    IF v_expiries = '{}' OR v_callers ~ '\m(put_override|undo_[a-z]+_step)"?\(' OR pglimit.is_restoring() THEN
        RETURN;
    END IF;

    -- The text between any two quotes is tried. Pairing them would go wrong after an apostrophe in a comment.
    -- A time that the statement compares with only selects rows, so it may be written in any way.
    FOR v_literal IN
        SELECT DISTINCT piece
        FROM (SELECT piece, lag(piece, 1, '') OVER (ORDER BY n) AS previous, lead(piece, 1, '') OVER (ORDER BY n) AS next
              FROM string_to_table(current_query(), '''') WITH ORDINALITY AS p (piece, n)) AS pieces
        WHERE piece ~ '\d' AND length(piece) BETWEEN 6 AND 64 AND next !~* '^(::\w+)?\s+AT\s+TIME\s+ZONE'
          AND right(previous, 100) !~* '([<>]=|<|[^=]>|\m(BETWEEN|AND|(WHERE|AND|OR)\s+[\w.":]+\s*=))\s*$'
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
END $$;
