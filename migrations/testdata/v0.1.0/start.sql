-- What 0.1.0's limiter and support had done by 12:00:00. The calls are those that its Go code makes.

SELECT pglimit.declare_v1('[
    {"name": "standard", "max_requests": 10, "window_seconds": 60, "algorithm": "rolling", "per": "key", "per_app": true,
     "burst_factor": 2, "burst_seconds": 10, "shadow": false},
    {"name": "bulk",   "max_requests": 5,  "window_seconds": 60, "algorithm": "fixed", "per": "key",       "per_app": false, "shadow": false},
    {"name": "events", "max_requests": 20, "window_seconds": 60, "algorithm": "fixed", "per": "workspace", "per_app": false, "shadow": false}]');

SELECT pglimit.spend_v1('1s',
    '{bulk/key/fixed/60/, events/workspace/fixed/60/, standard/key/rolling/60/office}', '{bulk, events, standard}',
    '{t, f, t}', '{60s, 60s, 60s}', '{f, f, t}', '{5, 20, 10}',
    '{acme, fixed, forgiven, planned, rolling}', '{2, 1, 1, 1, 3}', '{acme, acme, acme, acme, acme}',
    '{NULL, NULL, NULL, 8, NULL}', '{20, 3, 5, 6, 4}');

SELECT pglimit.log_denials_v1('{2030-03-01 12:00Z}', '{forgiven}', '{acme}', '{bulk}', '{f}', '{7}');

SELECT pglimit.set_limit('raised', 50, 'bulk', reason => 'contract');
SELECT pglimit.set_limit('raised', 70, 'bulk', '2030-03-01 13:00Z', 'import');
SELECT pglimit.set_limit('expired', 0, 'bulk', '2030-03-01 12:00:10Z');
SELECT pglimit.set_limit(workspace => 'globex', policy => 'standard', max_requests => 2147483647);

-- AtMostOnce stored this for POST /orders with the body {"item":7}, the key order-1 and the scope acme.
SELECT pglimit.idempotency_claim_v1(id, fingerprint, '31s', '24h'), pglimit.idempotency_finish_v1(id, fingerprint, response)
FROM (VALUES (
    bytea '\xef56e51bcb051fa4a8c4edd56ee44b4553af1eb528ddbf811bdf43f959fb7c5c',
    bytea '\x0fe935b64110508d12ef16937194c4929b4052494e529508aec400e7963e5688',
    bytea '\x4de45e350200e9abe1e6eea3852951402b6726df70862d9d07100b53ab2f1d56854f2d709eb0540c0ea99915fad3224b'
          'a8e6cfedcbdbeaca6327fa9775909d3e5b965a12d4b3576b69ec5f9f3dffe76b133e71d56c53d9b25ff013e3ed3958e2'
          '40f2f6267017e88353983099afbcbacf8f56376bccab7b1c5bd22b0c894ab59d5b7d6211f79c562b7ae45d147fa10d33'
          '7d10ea49c0d5601436878a60e784'
)) AS stored (id, fingerprint, response);
