-- What callers have used.

-- Counters as the next decision finds them: within their window, rewound if the
-- clock has stepped back, and with no reset waiting.
CREATE VIEW pglimit.live_counters AS
SELECT c.key, c.meter, c.workspace, m.policy, m.per, m.app, m.window_seconds, clock.now,
       CASE WHEN c.newest_at > clock.now THEN pglimit.rewound(c, clock.now) ELSE c END AS counter
FROM pglimit.clock() AS clock (now), pglimit.counters c, pglimit.parse_meter(c.meter) AS m
WHERE NOT pglimit.is_released(c.newest_at, c.span, clock.now)
  AND NOT EXISTS (SELECT FROM pglimit.resets r WHERE (r.key, r.meter) = (c.key, c.meter));
COMMENT ON VIEW pglimit.live_counters IS 'The limiter''s own state. Read the view usage instead.';

-- The union, unlike a CASE, lets a search by key or workspace reach the primary key.
CREATE VIEW pglimit.usage AS
SELECT c.key, c.workspace, c.policy, c.app,
       pglimit.used(c.counter, c.now)                                  AS used,
       l.max_requests,
       greatest(l.max_requests - pglimit.used(c.counter, c.now), 0)    AS remaining,
       CASE WHEN p.burst_factor > 1 AND c.workspace IS NOT NULL THEN greatest(pglimit.burst_left(
           coalesce(burst.counter, pglimit.blank_counter(NULL, NULL, (c.counter).span, false)),
           (c.counter).span, p.burst_factor, l.max_requests, c.now), 0) END AS burst_remaining,
       pglimit.resets_at(c.counter, l.max_requests, c.now)             AS resets_at,
       c.window_seconds, l.source, l.override_id,
       NOT (p.shadow OR p.suspended)                                   AS enforced
FROM (SELECT key, workspace, policy, app, window_seconds, now, counter FROM pglimit.live_counters WHERE per = 'key'
      UNION ALL
      SELECT NULL, key, policy, app, window_seconds, now, counter FROM pglimit.live_counters WHERE per = 'workspace') AS c
LEFT JOIN pglimit.policies p ON p.name = c.policy
CROSS JOIN pglimit.limit_in_force(c.key, c.workspace, c.policy, (c.counter).plan_limit,
                                  coalesce(p.max_requests, (c.counter).max_requests), c.now) AS l
LEFT JOIN LATERAL (
    SELECT b.counter FROM pglimit.live_counters b
    WHERE p.burst_factor > 1 AND b.key = c.workspace AND b.per = 'burst' AND b.policy = c.policy AND b.app IS NOT DISTINCT FROM c.app
    ORDER BY (b.counter).newest_at DESC LIMIT 1
) AS burst ON true;

COMMENT ON VIEW   pglimit.usage                 IS 'One row for each window that is open now. A caller with no row has its whole limit left.';
COMMENT ON COLUMN pglimit.usage.key             IS 'The API key''s ID, or NULL where a whole workspace is counted together.';
COMMENT ON COLUMN pglimit.usage.workspace       IS 'The workspace, as of the last admitted request.';
COMMENT ON COLUMN pglimit.usage.policy          IS 'A name from pglimit.policies.';
COMMENT ON COLUMN pglimit.usage.app             IS 'The app, if the policy counts each by itself.';
COMMENT ON COLUMN pglimit.usage.used            IS 'The cost of the requests that the window holds.';
COMMENT ON COLUMN pglimit.usage.max_requests    IS 'The limit in force.';
COMMENT ON COLUMN pglimit.usage.remaining       IS 'What is left of the limit.';
COMMENT ON COLUMN pglimit.usage.burst_remaining IS 'What the key can draw from its workspace''s burst on top of that, or NULL if it has none.';
COMMENT ON COLUMN pglimit.usage.resets_at       IS 'When remaining next rises.';
COMMENT ON COLUMN pglimit.usage.window_seconds  IS 'The length of the window.';
COMMENT ON COLUMN pglimit.usage.source          IS 'Where the limit comes from: key override, workspace override, plan or policy.';
COMMENT ON COLUMN pglimit.usage.override_id     IS 'The id in overrides, if the limit comes from there.';
COMMENT ON COLUMN pglimit.usage.enforced        IS 'False while the policy is a shadow or suspended, and so denies nothing.';
