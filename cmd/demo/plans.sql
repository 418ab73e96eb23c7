-- The pro plan of the profile "metered". It is written once for each database, so
-- that a restart undoes no edit, not even the deletion of a limit.
DO $$
BEGIN
  IF to_regclass('demo.plans_written') IS NOT NULL THEN
    RETURN;
  END IF;
  CREATE TABLE demo.plans_written ();

  PERFORM pglimit.set_limit(plan => 'pro', policy => 'rate',    max_requests => 100);
  PERFORM pglimit.set_limit(plan => 'pro', policy => 'monthly', max_requests => 100000);
  PERFORM pglimit.set_limit(plan => 'pro', policy => 'tokens',  max_requests => 200000);
END
$$;
