-- The one clock that pglimit reads.

CREATE FUNCTION pglimit.clock() RETURNS timestamptz
LANGUAGE sql VOLATILE
RETURN clock_timestamp();
COMMENT ON FUNCTION pglimit.clock IS 'The clock that every window and expiry is measured on.';
