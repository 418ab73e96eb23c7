-- What callers have used.

-- Counters as the next decision finds them: not expired, rewound if the clock has
-- stepped back, and with no reset pending.
CREATE VIEW pglimit.live_counters AS
SELECT c.key, c.meter, c.workspace, m.policy, m.per, m.algorithm, m.app,
       CASE m.algorithm WHEN 'quota' THEN (pglimit.span_micros((c.counter).span) / 1000000)::integer ELSE m.window_seconds END AS window_seconds,
       clock.now,
       CASE WHEN m.algorithm = 'quota'
            THEN pglimit.with_fast_total(c.counter, (SELECT q.fast_total FROM pglimit.quota_periods q
                                                     WHERE (q.key, q.meter, q.period_start) = (c.key, c.meter, (c.counter).window_start)))
            WHEN (c.counter).newest_at > clock.now THEN pglimit.rewound(c.counter, clock.now)
            ELSE c.counter END AS counter
FROM pglimit.clock() AS clock (now), pglimit.current_counters c, pglimit.parse_meter(c.meter) AS m
WHERE NOT pglimit.is_expired(c.counter, clock.now)
  -- NOT EXISTS could become a join that reads all resets for each counter, because their statistics are seldom current.
  AND (SELECT true FROM pglimit.resets r WHERE (r.key, r.meter) = (c.key, c.meter) LIMIT 1) IS NULL;
COMMENT ON VIEW pglimit.live_counters IS 'The limiter''s own state. Read the view usage instead.';

-- What a live counter shows under the limit in force. burst is NULL if none has opened.
CREATE FUNCTION pglimit.counter_usage(
    c pglimit.counters, burst pglimit.counters, p pglimit.policies, p_limit bigint, p_at timestamptz,
    OUT used bigint, OUT remaining bigint, OUT burst_remaining bigint, OUT resets_at timestamptz)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    t pglimit.terms := pglimit.stored_terms(c);
BEGIN
    t.max_requests := p_limit;
    t.capacity     := pglimit.capacity(t.algorithm, p_limit, p.max_requests, p.capacity);
    used           := pglimit.used(c, t, p_at);
    remaining      := greatest(t.capacity - used, 0);
    resets_at      := pglimit.resets_at(c, t, used, p_at);
    IF p.burst_factor > 1 AND c.workspace IS NOT NULL THEN
        burst           := coalesce(burst, pglimit.blank_counter(NULL, NULL, c.span));
        burst_remaining := greatest(pglimit.burst_left(burst, t, p.burst_factor, p_at), 0);
    END IF;
END $$;

-- The union, unlike a CASE, lets a search by key or workspace use an index.
CREATE VIEW pglimit.usage AS
SELECT c.key, c.workspace, c.policy, c.app, u.used, l.max_requests, u.remaining, u.burst_remaining, u.resets_at,
       c.window_seconds, l.source, l.override_id, NOT (p.shadow OR pglimit.is_suspended(p, c.now)) AS enforced, (c.counter).plan
FROM (SELECT key, workspace, policy, app, window_seconds, now, counter FROM pglimit.live_counters WHERE per = 'key'
      UNION ALL
      SELECT NULL, key, policy, app, window_seconds, now, counter FROM pglimit.live_counters WHERE per = 'workspace') AS c
LEFT JOIN pglimit.policies p ON p.name = c.policy
CROSS JOIN pglimit.limit_in_force(c.key, c.workspace, (c.counter).plan, c.policy, (c.counter).plan_limit,
                                  coalesce(p.max_requests, (c.counter).max_requests), c.now) AS l
LEFT JOIN LATERAL (
    SELECT b.counter FROM pglimit.live_counters b
    WHERE p.burst_factor > 1 AND b.key = c.workspace AND b.per = 'burst' AND b.policy = c.policy AND b.app IS NOT DISTINCT FROM c.app
    ORDER BY (b.counter).newest_at DESC LIMIT 1
) AS burst ON true
CROSS JOIN pglimit.counter_usage(c.counter, burst.counter, p, l.max_requests, c.now) AS u;

COMMENT ON VIEW   pglimit.usage                 IS 'One row for each window that is open now. A caller with no row has its whole limit left.';
COMMENT ON COLUMN pglimit.usage.key             IS 'The API key''s ID, or NULL where a whole workspace is counted together.';
COMMENT ON COLUMN pglimit.usage.workspace       IS 'The workspace, as of the last admitted request.';
COMMENT ON COLUMN pglimit.usage.policy          IS 'A name from pglimit.policies.';
COMMENT ON COLUMN pglimit.usage.app             IS 'The app, if the policy counts each by itself.';
COMMENT ON COLUMN pglimit.usage.used            IS 'The cost that the window holds, the tokens that the bucket lacks, or the places in use.';
COMMENT ON COLUMN pglimit.usage.max_requests    IS 'The limit in force.';
COMMENT ON COLUMN pglimit.usage.remaining       IS 'What is left of the limit, or what the token bucket holds.';
COMMENT ON COLUMN pglimit.usage.burst_remaining IS 'What the key can draw from its workspace''s burst on top of that, or NULL if it has none.';
COMMENT ON COLUMN pglimit.usage.resets_at       IS 'When remaining next rises.';
COMMENT ON COLUMN pglimit.usage.window_seconds  IS 'The length of the window.';
COMMENT ON COLUMN pglimit.usage.source          IS 'Where the limit comes from: key override, workspace override, plan override, plan (the application passed it) or policy.';
COMMENT ON COLUMN pglimit.usage.override_id     IS 'The id in overrides, if the limit comes from there.';
COMMENT ON COLUMN pglimit.usage.enforced        IS 'False while the policy is a shadow or suspended, and so denies nothing.';
COMMENT ON COLUMN pglimit.usage.plan            IS 'The plan, as of the last admitted request.';
