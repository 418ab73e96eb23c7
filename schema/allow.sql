-- Decisions for callers in any language. These functions do what the Go limiter does around its
-- entry points: they lay out one request from the declared policies, and have it decided.

-- Tries the algorithm's fast path for a request under one policy. Returns NULL if that has not spent its cost.
CREATE FUNCTION pglimit.spend_one(
    p_lock_timeout text, p pglimit.policies, p_costs bigint[], p_plan_limits bigint[], p_key text, p_workspace text, p_app text, p_plan text)
RETURNS pglimit.item_result
LANGUAGE plpgsql AS $$
DECLARE
    v_call   pglimit.call := pglimit.begin_call(p_lock_timeout, NULL, NULL, NULL);
    v_meters text[]       := ARRAY[pglimit.meter_of(p.name, p.per, p.algorithm, pglimit.span_seconds(p), CASE WHEN p.per_app THEN p_app END)];
    v_spans  interval[]   := ARRAY[pglimit.span_seconds(p) * interval '1 second'];
    v_keys   text[]       := ARRAY[CASE p.per WHEN 'key' THEN p_key ELSE p_workspace END];
    v_limits bigint[];
    s        pglimit.spent;
BEGIN
    -- This stands in for the copy of the overrides that an instance has.
    SELECT ARRAY[l.max_requests] INTO v_limits
    FROM pglimit.block_in_force(p_key, p_workspace, v_call.began_at) AS b,
         pglimit.limit_in_force(CASE p.per WHEN 'key' THEN p_key END, p_workspace, p_plan, p.name, p_plan_limits[1], p.max_requests, v_call.began_at) AS l
    WHERE NOT b.blocked AND (SELECT r.id FROM pglimit.resets r WHERE (r.key, r.meter) = (v_keys[1], v_meters[1]) LIMIT 1) IS NULL;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    v_call.has_resets := false;

    CASE p.algorithm
    WHEN 'fixed' THEN
        SELECT * INTO s FROM pglimit.spend_fixed_v2(
            NULL, NULL, NULL, NULL, v_call.version, '(,)',
            v_meters, NULL, NULL, v_spans, ARRAY[p.max_requests], ARRAY[p.capacity], ARRAY[p.algorithm],
            v_keys, '{1}', ARRAY[p_workspace], ARRAY[p_plan], p_plan_limits, v_limits, p_costs, v_call);
    WHEN 'rolling' THEN
        SELECT * INTO s FROM pglimit.spend_rolling_v2(
            NULL, NULL, NULL, NULL, v_call.version, '(,)',
            v_meters, NULL, NULL, v_spans, ARRAY[p.max_requests], ARRAY[p.capacity], ARRAY[p.algorithm],
            v_keys, '{1}', ARRAY[p_workspace], ARRAY[p_plan], p_plan_limits, v_limits, p_costs, v_call);
    WHEN 'token_bucket' THEN
        SELECT * INTO s FROM pglimit.spend_token_bucket_v2(
            NULL, NULL, NULL, NULL, v_call.version, '(,)',
            v_meters, NULL, NULL, v_spans, ARRAY[p.max_requests], ARRAY[p.capacity], ARRAY[p.algorithm],
            v_keys, '{1}', ARRAY[p_workspace], ARRAY[p_plan], p_plan_limits, v_limits, p_costs, v_call);
    WHEN 'quota' THEN
        SELECT * INTO s FROM pglimit.spend_quota_v2(
            NULL, NULL, NULL, NULL, v_call.version, '(,)',
            v_meters, NULL, NULL, v_spans, ARRAY[p.max_requests], ARRAY[p.capacity], ARRAY[p.algorithm],
            v_keys, '{1}', ARRAY[p_workspace], ARRAY[p_plan], p_plan_limits, v_limits, p_costs, v_call);
    END CASE;
    -- A quota's total is the start of its period.
    RETURN CASE WHEN FOUND THEN ROW(s.decided_at, p.shadow OR (p.name = ANY (s.suspended)) IS TRUE, 'fits', s.max_requests, s.remaining,
                                    s.resets_at, pglimit.micros(s.resets_at) - s.total)::pglimit.item_result END;
END $$;

-- Decides one request, with names as they are stored, and returns a result for each policy.
--
-- The SET clauses end what begin_call sets, so the caller's transaction commits as it would have.
-- The call takes no turn, which would be shared with other subjects until that transaction ends.
CREATE FUNCTION pglimit.decide_one(
    p_mode text, p_lock_timeout text, p_policies pglimit.policies[], p_costs bigint[], p_plan_limits bigint[],
    p_key text, p_workspace text, p_app text, p_plan text, p_zone text, p_anchor timestamptz)
RETURNS pglimit.item_result[]
LANGUAGE plpgsql
SET synchronous_commit = on
SET lock_timeout = 0 AS $$
DECLARE
    n            integer := cardinality(p_policies);
    p            pglimit.policies;
    b            integer := n; -- the last meter: policy i has meter i, and the bursts' come after those
    v_subjects   text[];
    v_meters     text[];
    v_spans      interval[];
    v_names      text[];
    v_per_key    boolean[];
    v_limits     bigint[];
    v_capacities bigint[];
    v_algorithms text[];
    v_lockouts   interval[];
    v_shadow     boolean[];
    v_factors    integer[];
    v_burst_of   integer[];
    v_counter_of integer[];
    v_meter_of   integer[] := '{1}';
    v_keys       text[];
    v_results    pglimit.item_result[];
BEGIN
    IF n = 1 AND p_mode = 'wait' AND p_costs[1] > 0 AND (p_policies[1]).lockout_seconds IS NULL THEN
        v_results := ARRAY[pglimit.spend_one(p_lock_timeout, p_policies[1], p_costs, p_plan_limits, p_key, p_workspace, p_app, p_plan)];
        IF (v_results[1]).verdict = 'fits' THEN
            RETURN v_results;
        END IF;
    END IF;

    FOR i IN 1 .. n LOOP
        p := p_policies[i];
        v_subjects[i]   := CASE p.per WHEN 'key' THEN p_key ELSE p_workspace END;
        v_meters[i]     := pglimit.meter_of(p.name, p.per, p.algorithm, pglimit.span_seconds(p), CASE WHEN p.per_app THEN p_app END);
        v_spans[i]      := pglimit.span_seconds(p) * interval '1 second';
        v_names[i]      := p.name;
        v_per_key[i]    := p.per = 'key';
        v_limits[i]     := p.max_requests;
        v_capacities[i] := p.capacity;
        v_algorithms[i] := p.algorithm;
        v_lockouts[i]   := p.lockout_seconds * interval '1 second';
        v_shadow[i]     := p.shadow;
        v_factors[i]    := p.burst_factor;
        IF p.burst_factor > 0 AND p_workspace IS NOT NULL THEN
            b             := b + 1;
            v_subjects[b] := p_workspace;
            v_meters[b]   := pglimit.meter_of(p.name, 'burst', 'fixed', p.burst_seconds + p.window_seconds, CASE WHEN p.per_app THEN p_app END);
            v_spans[b]    := (p.burst_seconds + p.window_seconds) * interval '1 second';
            v_burst_of[i] := b;
        END IF;
    END LOOP;

    -- Each meter has one counter. They go in the order in which every call locks them.
    v_keys := v_subjects;
    IF b > 1 THEN
        SELECT array_agg(m), array_agg(v_subjects[m]) INTO v_meter_of, v_keys
        FROM (SELECT m FROM generate_series(1, b) AS m
              ORDER BY m > n, v_algorithms[m] COLLATE "C", v_subjects[m] COLLATE "C", v_meters[m] COLLATE "C") AS sorted;
    END IF;
    FOR i IN 1 .. n LOOP
        v_counter_of[i] := array_position(v_meter_of, i);
        v_burst_of[i]   := coalesce(array_position(v_meter_of, v_burst_of[i]), 0);
    END LOOP;

    SELECT array_agg(ROW(d.decided_at, v_shadow[d.item] OR (v_names[d.item] = ANY (d.suspended)) IS TRUE, d.verdict,
                         d.max_count, d.remaining, d.resets_at, d.state[3])::pglimit.item_result ORDER BY d.item)
    INTO v_results
    FROM pglimit.decide_v2(
        p_lock_timeout => p_lock_timeout, p_clean_version => -1, p_turn => NULL, p_turn_timeout => NULL, p_mode => p_mode,
        p_meters => v_meters, p_policies => v_names, p_per_key => v_per_key, p_spans => v_spans, p_limits => v_limits,
        p_capacities => v_capacities, p_algorithms => v_algorithms, p_lockouts => v_lockouts, p_shadow => v_shadow,
        p_burst_factors => v_factors, p_keys => v_keys, p_meter_of => v_meter_of, p_bursts => b - n,
        p_counter_of => v_counter_of, p_burst_of => v_burst_of, p_workspaces => array_fill(p_workspace, ARRAY[n]),
        p_plans => array_fill(p_plan, ARRAY[n]), p_plan_limits => p_plan_limits, p_costs => p_costs, p_holders => NULL,
        p_zones => array_fill(p_zone, ARRAY[n]), p_anchors => array_fill(p_anchor, ARRAY[n]),
        p_request_keys => ARRAY[p_key], p_ends => ARRAY[n]) AS d;
    RETURN v_results;
END $$;

-- Checks a request and answers it. It spends and logs only with p_spend.
CREATE FUNCTION pglimit.answer(
    p_spend boolean, p_key text, p_names text[], p_workspace text, p_app text, p_plan text, p_cost bigint,
    p_costs jsonb, p_limits jsonb, p_zone text, p_anchor timestamptz, p_namespace text)
RETURNS pglimit.decision
LANGUAGE plpgsql AS $$
DECLARE
    v_key       text := pglimit.counted_name(p_key);
    v_workspace text := pglimit.counted_name(p_workspace);
    v_app       text := pglimit.counted_name(p_app);
    v_plan      text := pglimit.counted_name(p_plan);
    v_timeout   text := coalesce(nullif(current_setting('lock_timeout'), '0'), '5s');
    v_now       timestamptz := pglimit.clock();
    v_zone      text;
    v_name      text;
    p           pglimit.policies;
    v_names     text[] := '{}';
    v_policies  pglimit.policies[];
    v_costs     bigint[];
    v_limits    bigint[];
    v_results   pglimit.item_result[];
BEGIN
    -- An older snapshot would hide what others have spent. Trying again cannot help, so this is no serialization failure.
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE invalid_transaction_state USING
            MESSAGE = format('pglimit decides only at the isolation level read committed, not %s', current_setting('transaction_isolation')),
            HINT    = 'Call it in a transaction of its own, started with BEGIN ISOLATION LEVEL READ COMMITTED.';
    ELSIF p_spend AND current_setting('transaction_read_only') = 'on' THEN
        RAISE read_only_sql_transaction USING
            MESSAGE = 'pglimit.allow cannot spend in a read-only transaction',
            HINT    = 'Call it on the primary, in a transaction that may write. pglimit.peek only reads.';
    ELSIF p_cost < 0 THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('cost is %s, must not be negative', p_cost),
            HINT    = 'Leave it out for a cost of 1. To give a cost back, roll back the transaction that spent it.';
    END IF;

    FOREACH v_name IN ARRAY coalesce(nullif(p_names, '{}'), '{default}') LOOP
        CONTINUE WHEN v_name = ANY (v_names);
        p := pglimit.usable_policy(coalesce(nullif(p_namespace, '') || '.', '') || v_name);
        IF (CASE p.per WHEN 'key' THEN v_key ELSE v_workspace END) IS NULL THEN
            RAISE invalid_parameter_value USING
                MESSAGE = format('%s is empty, and policy "%s" counts by it', p.per, p.name),
                HINT    = CASE p.per WHEN 'key' THEN 'Pass the API key''s ID, never its secret, as the first argument.'
                                     ELSE 'Pass the caller''s workspace, as in workspace => ''acme''.' END;
        ELSIF p.algorithm = 'quota' THEN
            v_zone := pglimit.read_calendar(p_zone, p_anchor);
        END IF;
        v_names    := v_names || v_name;
        v_policies := v_policies || p;
    END LOOP;

    IF p_costs IS NOT NULL OR p_limits IS NOT NULL THEN
        PERFORM pglimit.check_amounts('costs', p_costs, v_names), pglimit.check_amounts('limits', p_limits, NULL);
    END IF;
    FOR i IN 1 .. cardinality(v_names) LOOP
        -- Any cost above every limit gets the same answer, and sums cannot overflow.
        v_costs[i]  := least(coalesce((p_costs -> v_names[i])::bigint, p_cost, 1), pglimit.highest_limit() + 1);
        v_limits[i] := (p_limits -> v_names[i])::bigint;
    END LOOP;

    -- A key that has just been denied will probably be again, and that takes no lock to find
    -- out. So its flood does not stand in line for the counters that it shares with others.
    IF NOT p_spend OR EXISTS (SELECT FROM pglimit.denials d
                              WHERE d.key = coalesce(v_key, '') AND d.minute = pglimit.minute_of(v_now) AND NOT d.shadow) THEN
        v_results := pglimit.decide_one('peek', v_timeout, v_policies, v_costs, v_limits, v_key, v_workspace, v_app, v_plan, v_zone, p_anchor);
    END IF;
    IF p_spend AND (v_results IS NULL OR pglimit.is_admitted(v_results)) THEN
        v_results := pglimit.decide_one('wait', v_timeout, v_policies, v_costs, v_limits, v_key, v_workspace, v_app, v_plan, v_zone, p_anchor);
    END IF;
    RETURN pglimit.conclude(v_results, v_policies, v_names, p_spend, v_key, v_workspace, v_app);
END $$;

-- These return a set of one row, because SELECT (pglimit.allow(...)).* would call any other function once for each column.
CREATE FUNCTION pglimit.allow(
    key text DEFAULT NULL, policies text[] DEFAULT NULL, workspace text DEFAULT NULL, app text DEFAULT NULL, plan text DEFAULT NULL,
    cost bigint DEFAULT 1, costs jsonb DEFAULT NULL, limits jsonb DEFAULT NULL,
    zone text DEFAULT NULL, anchor timestamptz DEFAULT NULL, namespace text DEFAULT NULL)
RETURNS SETOF pglimit.decision ROWS 1
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off
SET jit = off AS $$
BEGIN
    RETURN NEXT pglimit.answer(true, key, policies, workspace, app, plan, cost, costs, limits, zone, anchor, namespace);
END $$;
COMMENT ON FUNCTION pglimit.allow IS 'Decides a request under the declared policies, and spends its cost if it is admitted, as part of the caller''s transaction.';

CREATE FUNCTION pglimit.peek(
    key text DEFAULT NULL, policies text[] DEFAULT NULL, workspace text DEFAULT NULL, app text DEFAULT NULL, plan text DEFAULT NULL,
    cost bigint DEFAULT 1, costs jsonb DEFAULT NULL, limits jsonb DEFAULT NULL,
    zone text DEFAULT NULL, anchor timestamptz DEFAULT NULL, namespace text DEFAULT NULL)
RETURNS SETOF pglimit.decision ROWS 1
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off
SET jit = off AS $$
BEGIN
    RETURN NEXT pglimit.answer(false, key, policies, workspace, app, plan, cost, costs, limits, zone, anchor, namespace);
END $$;
COMMENT ON FUNCTION pglimit.peek IS 'Answers as pglimit.allow would, but spends nothing, locks nothing and logs nothing.';
