-- The one clock that pglimit reads.

CREATE FUNCTION pglimit.clock() RETURNS timestamptz
LANGUAGE sql VOLATILE
RETURN clock_timestamp();
COMMENT ON FUNCTION pglimit.clock IS 'The clock that every window and expiry is measured on.';

-- Arithmetic on times is done in whole microseconds, which is all that they hold.
CREATE FUNCTION pglimit.micros(p_at timestamptz) RETURNS bigint
LANGUAGE sql STABLE
RETURN (date_part('epoch', p_at) * 1000000)::bigint;

CREATE FUNCTION pglimit.span_micros(p_span interval) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN (date_part('epoch', p_span) * 1000000)::bigint;

-- The result has no days in it, so adding it to a time ignores summer time.
CREATE FUNCTION pglimit.span_of(p_micros bigint) RETURNS interval
LANGUAGE sql IMMUTABLE
RETURN p_micros * interval '1 microsecond';

CREATE FUNCTION pglimit.time_of(p_micros bigint) RETURNS timestamptz
LANGUAGE sql STABLE
RETURN timestamptz 'epoch' + pglimit.span_of(p_micros);

-- Whether what was counted at p_counted_at has stopped counting by p_at.
CREATE FUNCTION pglimit.is_released(p_counted_at timestamptz, p_span interval, p_at timestamptz) RETURNS boolean
LANGUAGE sql STABLE
RETURN p_counted_at + p_span <= p_at;
