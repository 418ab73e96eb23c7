-- What quotas have served, for invoices.

-- The union, unlike a CASE, lets a search by key use an index.
CREATE VIEW pglimit.quota_usage AS
SELECT q.key, q.workspace, m.policy, m.app, q.period_start, q.period_end, q.used,
       CASE WHEN q.period_end > clock.now THEN l.max_requests ELSE q.max_requests END AS max_requests
FROM pglimit.clock() AS clock (now)
CROSS JOIN (
    SELECT key, meter, workspace, plan, period_start, period_end, plan_limit, max_requests, used
    FROM pglimit.quota_totals WHERE split_part(meter, '/', 2) = 'key'
    UNION ALL
    SELECT NULL, meter, workspace, plan, period_start, period_end, plan_limit, max_requests, used
    FROM pglimit.quota_totals WHERE split_part(meter, '/', 2) = 'workspace'
) AS q
CROSS JOIN pglimit.parse_meter(q.meter) AS m
LEFT JOIN pglimit.policies p ON p.name = m.policy
CROSS JOIN pglimit.limit_in_force(q.key, q.workspace, q.plan, m.policy, q.plan_limit, coalesce(p.max_requests, q.max_requests), clock.now) AS l;

COMMENT ON VIEW   pglimit.quota_usage              IS 'One row for each subject and period in which a quota has admitted a request.';
COMMENT ON COLUMN pglimit.quota_usage.key          IS 'The API key''s ID, or NULL where a whole workspace is counted together.';
COMMENT ON COLUMN pglimit.quota_usage.workspace    IS 'The workspace, as of the period''s last request.';
COMMENT ON COLUMN pglimit.quota_usage.policy       IS 'A name from pglimit.policies.';
COMMENT ON COLUMN pglimit.quota_usage.app          IS 'The app, if the policy counts each by itself.';
COMMENT ON COLUMN pglimit.quota_usage.period_start IS 'The first moment of the period.';
COMMENT ON COLUMN pglimit.quota_usage.period_end   IS 'The first moment after it.';
COMMENT ON COLUMN pglimit.quota_usage.used         IS 'The cost of all that was served, also past the limit. A reset leaves it as it is.';
COMMENT ON COLUMN pglimit.quota_usage.max_requests IS 'The limit in force or, once the period has ended, that of its last request.';
