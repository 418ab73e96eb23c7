-- The probe, which an instance sends when it starts and during an outage.

-- Decides a few requests under each of the algorithms, and rolls them back. That needs the
-- schema, the grant, a writable server and unlocked tables. It also has this session
-- compile and plan what a decision runs, which takes far longer than the decision. A crowd
-- of new sessions would otherwise do that one after another, each holding the counter.
CREATE FUNCTION pglimit.probe_v2(p_lock_timeout text, p_algorithms text[], OUT decided_at timestamptz)
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off
SET jit = off AS $$
DECLARE
    v_keys      text[] := ARRAY['probe ' || pg_backend_pid() || ' ']; -- No stored name ends in a space.
    v_version   bigint := coalesce(pg_sequence_last_value('pglimit.change_versions'), 0);
    v_algorithm text;
    v_meters    text[];
    c           pglimit.counters;
BEGIN
    BEGIN
        FOREACH v_algorithm IN ARRAY p_algorithms LOOP
            v_meters := ARRAY['probe/key/' || v_algorithm || '/86400/'];
            PERFORM pglimit.spend_together_v2(
                p_lock_timeout => p_lock_timeout, p_clean_version => -1, p_turn => NULL, p_turn_timeout => NULL,
                p_copy_version => v_version, p_copy_times => '(,)',
                p_meters => v_meters, p_policies => '{probe}', p_per_key => '{t}', p_spans => '{24 hours}', p_limits => '{2}',
                p_capacities => NULL, p_algorithms => ARRAY[v_algorithm], p_keys => v_keys, p_meter_of => '{1}',
                p_workspaces => NULL, p_plans => NULL, p_plan_limits => NULL, p_max_requests => ARRAY[NULL::bigint], p_costs => '{1}');

            -- The first request is admitted, and the second denied.
            PERFORM pglimit.decide_v2(
                p_lock_timeout => p_lock_timeout, p_clean_version => -1, p_turn => NULL, p_turn_timeout => NULL, p_mode => 'wait',
                p_meters => v_meters, p_policies => '{probe}', p_per_key => '{t}', p_spans => '{24 hours}', p_limits => '{2}',
                p_capacities => NULL, p_algorithms => ARRAY[v_algorithm], p_lockouts => NULL, p_shadow => '{f}', p_burst_factors => '{0}',
                p_keys => v_keys, p_meter_of => '{1}', p_bursts => 0,
                p_counter_of => '{1,1}', p_burst_of => '{0,0}', p_workspaces => NULL, p_plans => NULL, p_plan_limits => NULL,
                p_costs => '{1,2}', p_holders => '{1,2}', p_zones => NULL, p_anchors => NULL, p_request_keys => NULL, p_ends => '{1,2}');
        END LOOP;

        -- What a spilled counter runs.
        c          := pglimit.blank_counter(v_keys[1], v_meters[1], '24 hours');
        c.revision := 101;
        PERFORM pglimit.read_spilled(c, '3', 3), pglimit.append_spilled(ARRAY[c], '{t}'), pglimit.measure_horizon();
        RAISE SQLSTATE 'PGL01';
    EXCEPTION WHEN SQLSTATE 'PGL01' THEN
        -- The rows are rolled back, but the transaction has an ID, and must not wait for a standby.
        SET LOCAL synchronous_commit = off;
    END;
    decided_at := pglimit.clock();
END $$;
