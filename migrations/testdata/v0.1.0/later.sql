-- What they went on to do at 12:00:20.

-- "rolling" spends 6 more, in a second slot. "bursting" spends its 10, and then 3 of its workspace's burst.
SELECT pglimit.decide_v1('1s',
    '{standard/key/rolling/60/office, standard/burst/fixed/70/office}', '{standard, standard}',
    '{t, f}', '{60s, 70s}', '{t, f}', '{10, 0}', '{f, f}', '{2, 0}',
    '{bursting, rolling, initech}', '{1, 1, 2}', 1,
    '{2, 1, 1}', '{0, 3, 3}', '{acme, initech, initech}', NULL, '{6, 10, 3}',
    '{1, 2, 3}', 'wait');

SELECT pglimit.set_limit('raised', 60, 'bulk', reason => 'mistake');
UPDATE pglimit.policies SET suspended = true WHERE name = 'events';

-- No decision follows, so this reset is still pending.
SELECT pglimit.reset_usage('forgiven');
