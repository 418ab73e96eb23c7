-- The fast path for requests under several policies.

-- Runs the fast paths of the batch's algorithms, in the order of their names, at one time.
-- If any counter lacks its row in the result, all is rolled back, and the rows show only which
-- counters would have fitted. Rolling back takes a second transaction ID for each call,
-- but locking and checking the counters first would look each of them up twice.
CREATE FUNCTION pglimit.spend_together_v2(
    p_lock_timeout text, p_clean_version bigint, p_turn integer, p_turn_timeout text, p_copy_version bigint, p_copy_times tstzrange,
    -- for each meter
    p_meters text[], p_policies text[], p_per_key boolean[], p_spans interval[], p_limits bigint[], p_capacities bigint[], p_algorithms text[],
    -- for each counter
    p_keys text[], p_meter_of integer[], p_workspaces text[], p_plans text[], p_plan_limits bigint[], p_max_requests bigint[], p_costs bigint[])
RETURNS SETOF pglimit.spent
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off
SET jit = off AS $$
DECLARE
    v_call pglimit.call := pglimit.begin_call(p_lock_timeout, p_clean_version, p_turn, p_turn_timeout);
    v_left integer      := cardinality(p_keys);
    v_rows integer;
BEGIN
    BEGIN
        IF 'fixed' = ANY (p_algorithms) THEN
            RETURN QUERY SELECT * FROM pglimit.spend_fixed_v2(
                NULL, NULL, NULL, NULL, p_copy_version, p_copy_times, p_meters, p_policies, p_per_key, p_spans, p_limits, p_capacities,
                p_algorithms, p_keys, p_meter_of, p_workspaces, p_plans, p_plan_limits, p_max_requests, p_costs, v_call);
            GET DIAGNOSTICS v_rows = ROW_COUNT;
            v_left := v_left - v_rows;
        END IF;
        IF 'quota' = ANY (p_algorithms) THEN
            RETURN QUERY SELECT * FROM pglimit.spend_quota_v2(
                NULL, NULL, NULL, NULL, p_copy_version, p_copy_times, p_meters, p_policies, p_per_key, p_spans, p_limits, p_capacities,
                p_algorithms, p_keys, p_meter_of, p_workspaces, p_plans, p_plan_limits, p_max_requests, p_costs, v_call);
            GET DIAGNOSTICS v_rows = ROW_COUNT;
            v_left := v_left - v_rows;
        END IF;
        IF 'rolling' = ANY (p_algorithms) THEN
            RETURN QUERY SELECT * FROM pglimit.spend_rolling_v2(
                NULL, NULL, NULL, NULL, p_copy_version, p_copy_times, p_meters, p_policies, p_per_key, p_spans, p_limits, p_capacities,
                p_algorithms, p_keys, p_meter_of, p_workspaces, p_plans, p_plan_limits, p_max_requests, p_costs, v_call);
            GET DIAGNOSTICS v_rows = ROW_COUNT;
            v_left := v_left - v_rows;
        END IF;
        IF 'token_bucket' = ANY (p_algorithms) THEN
            RETURN QUERY SELECT * FROM pglimit.spend_token_bucket_v2(
                NULL, NULL, NULL, NULL, p_copy_version, p_copy_times, p_meters, p_policies, p_per_key, p_spans, p_limits, p_capacities,
                p_algorithms, p_keys, p_meter_of, p_workspaces, p_plans, p_plan_limits, p_max_requests, p_costs, v_call);
            GET DIAGNOSTICS v_rows = ROW_COUNT;
            v_left := v_left - v_rows;
        END IF;
        IF v_left > 0 THEN
            RAISE SQLSTATE 'PGL01';
        END IF;
    EXCEPTION WHEN SQLSTATE 'PGL01' THEN
        NULL;
    END;
END $$;
