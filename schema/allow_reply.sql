-- The row that pglimit.allow and pglimit.peek return, and how it is made from each policy's result.

CREATE TYPE pglimit.decision AS (
    allowed boolean, policy text, max_requests bigint, remaining bigint, resets_at timestamptz, retry_after bigint,
    window_seconds bigint, never_fits boolean, blocked boolean, burst_remaining bigint, shadow_denied text);
COMMENT ON TYPE pglimit.decision IS 'The answer of pglimit.allow or pglimit.peek. It describes the limit that binds.';

-- What a decision says of one policy. A shadow is also a policy that is suspended.
CREATE TYPE pglimit.item_result AS (
    decided_at timestamptz, shadow boolean, verdict text, max_requests bigint, remaining bigint, resets_at timestamptz, span_micros bigint);

CREATE FUNCTION pglimit.is_admitted(p_results pglimit.item_result[]) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    r pglimit.item_result;
BEGIN
    FOREACH r IN ARRAY p_results LOOP
        IF r.verdict = 'blocked' OR r.verdict IN ('over', 'never') AND NOT r.shadow THEN
            RETURN false;
        END IF;
    END LOOP;
    RETURN true;
END $$;

-- Of two limits, the one with the lower rank binds: it leaves an admitted caller
-- less, or keeps a denied one out for longer. What can never fit waits longest.
CREATE FUNCTION pglimit.binding_rank(r pglimit.item_result, p_admitted boolean) RETURNS bigint[]
LANGUAGE sql STABLE
RETURN CASE WHEN NOT p_admitted      THEN ARRAY[(r.verdict <> 'never')::integer::bigint]
            WHEN r.verdict = 'burst' THEN ARRAY[0, r.remaining]
            ELSE ARRAY[r.remaining, 0] END || -pglimit.micros(r.resets_at);

-- Sums up the results, and logs their denials if p_log says so. p_names are the policies as the caller named them.
CREATE FUNCTION pglimit.conclude(
    p_results pglimit.item_result[], p_policies pglimit.policies[], p_names text[], p_log boolean, p_key text, p_workspace text, p_app text)
RETURNS pglimit.decision
LANGUAGE plpgsql AS $$
DECLARE
    d         pglimit.decision;
    r         pglimit.item_result;
    v_binding integer;
    v_denying integer[] := '{}';
    i         integer;
BEGIN
    d := ROW(pglimit.is_admitted(p_results), NULL, NULL, NULL, NULL, 0, NULL, false, (p_results[1]).verdict = 'blocked', NULL, NULL);
    FOR n IN 1 .. cardinality(p_results) LOOP
        EXIT WHEN d.blocked;
        r := p_results[n];
        IF r.shadow THEN
            IF r.verdict IN ('over', 'never') THEN
                d.shadow_denied := coalesce(d.shadow_denied, p_names[n]);
                v_denying       := v_denying || n;
            END IF;
        ELSIF (d.allowed OR r.verdict <> 'fits')
              AND (v_binding IS NULL OR pglimit.binding_rank(r, d.allowed) < pglimit.binding_rank(p_results[v_binding], d.allowed)) THEN
            v_binding := n;
        END IF;
    END LOOP;

    IF v_binding IS NOT NULL THEN
        r := p_results[v_binding];
        d.policy         := p_names[v_binding];
        d.max_requests   := r.max_requests;
        d.remaining      := greatest(r.remaining, 0);
        d.resets_at      := r.resets_at;
        d.window_seconds := coalesce((p_policies[v_binding]).window_seconds, (r.span_micros + 999999) / 1000000);
        IF NOT d.allowed THEN
            d.never_fits  := r.verdict = 'never';
            d.retry_after := (pglimit.micros(r.resets_at) - pglimit.micros(r.decided_at) + 999999) / 1000000;
        ELSIF r.verdict = 'burst' THEN
            d.burst_remaining := d.remaining;
            d.remaining       := 0;
        END IF;
    END IF;

    IF p_log AND d.blocked THEN
        PERFORM pglimit.log_at_commit((p_results[1]).decided_at, p_key, p_workspace, '(blocked)', p_app, false, 0);
    ELSIF p_log THEN
        FOREACH i IN ARRAY CASE WHEN d.allowed THEN v_denying ELSE v_denying || v_binding END LOOP
            r := p_results[i];
            PERFORM pglimit.log_at_commit(r.decided_at, p_key, p_workspace, (p_policies[i]).name, p_app, r.shadow, r.max_requests);
        END LOOP;
    END IF;
    RETURN d;
END $$;
