-- How pglimit.allow and pglimit.peek read their arguments. Programs send these, not people,
-- so the rules are the Go limiter's: nothing is trimmed, and letter case matters.

-- A key, workspace, plan or app as the limiter stores it, or NULL if it is empty.
CREATE FUNCTION pglimit.counted_name(p_name text) RETURNS text
LANGUAGE sql STABLE
RETURN CASE WHEN octet_length(p_name) > 256
              OR p_name COLLATE "C" ~ ('[' || pglimit.invisible_characters() || ']|^[' || pglimit.blank_characters()
                                       || ']|[' || pglimit.blank_characters() || ']$')
            THEN pglimit.fingerprint(p_name) ELSE nullif(p_name, '') END;

-- Returns the declared policy of that name, unless SQL cannot use it.
CREATE FUNCTION pglimit.usable_policy(p_name text) RETURNS pglimit.policies
LANGUAGE plpgsql STABLE AS $$
DECLARE
    p pglimit.policies;
BEGIN
    SELECT * INTO p FROM pglimit.policies WHERE name = p_name;
    IF NOT FOUND THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('there is no policy %s', coalesce(to_json(left(p_name, 200))::text, 'NULL')),
            HINT    = coalesce('Name some of these as policies: ' || (SELECT string_agg(name, ', ' ORDER BY name) FROM pglimit.policies) || '.',
                               'No policy is declared yet. The Go application declares its own when it starts.');
    ELSIF p.algorithm = 'concurrent' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('policy "%s" limits work in progress, and nothing in SQL could renew or free its place', p.name),
            HINT    = 'Use Reserve in Go for that policy.';
    END IF;
    RETURN p;
END $$;

-- The policy's window, or the span that stands for a quota's period.
CREATE FUNCTION pglimit.span_seconds(p pglimit.policies) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN coalesce(p.window_seconds, 86400 * CASE p.period WHEN 'day' THEN 1 WHEN 'week' THEN 7 WHEN 'month' THEN 30 END);

-- The opposite of parse_meter.
CREATE FUNCTION pglimit.meter_of(p_policy text, p_per text, p_algorithm text, p_seconds bigint, p_app text) RETURNS text
LANGUAGE sql STABLE
RETURN p_policy || '/' || p_per || '/' || p_algorithm || '/' || p_seconds::text || '/' || coalesce(p_app, '');

-- Checks costs or limits: an object that gives whole numbers for policies, and only for p_names unless that is NULL.
CREATE FUNCTION pglimit.check_amounts(p_argument text, p_amounts jsonb, p_names text[]) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_name   text;
    v_amount jsonb;
    v_hint   text := format('Pass whole numbers by policy, as in %s => ''{"tokens": 100}''.', p_argument);
BEGIN
    IF jsonb_typeof(p_amounts) <> 'object' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('%s is a JSON %s, must be an object', p_argument, jsonb_typeof(p_amounts)), HINT = v_hint;
    END IF;
    FOR v_name, v_amount IN SELECT * FROM jsonb_each(p_amounts) LOOP
        IF v_name <> ALL (p_names) AND p_names IS NOT NULL THEN
            RAISE invalid_parameter_value USING
                MESSAGE = format('%s names the policy %s, which is not among policies', p_argument, to_json(left(v_name, 200))),
                HINT    = 'Name it in policies too, and spell it the same in both.';
        ELSIF (CASE jsonb_typeof(v_amount) WHEN 'number'
               THEN v_amount::numeric % 1 = 0 AND v_amount::numeric BETWEEN 0 AND pglimit.highest_limit() END) IS NOT TRUE THEN
            RAISE invalid_parameter_value USING
                MESSAGE = format('%s has %s for %s, must be a whole number from 0 to %s',
                                 p_argument, left(v_amount::text, 80), to_json(left(v_name, 200)), pglimit.highest_limit()),
                HINT    = v_hint;
        END IF;
    END LOOP;
END $$;

-- Checks a quota's zone and anchor, and returns the zone, or NULL for UTC. PostgreSQL would read CET
-- as having no summer time, and any name that ends in a number as an offset, so those are refused.
CREATE FUNCTION pglimit.read_calendar(p_zone text, p_anchor timestamptz) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_zone text COLLATE "C" := btrim(p_zone);
BEGIN
    IF p_anchor < '1971-01-01 00:00Z' OR p_anchor >= '2200-01-01 00:00Z' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('anchor is %s, must be from 1971 to 2199', p_anchor),
            HINT    = 'Pass the start of the subscription, or NULL for calendar periods.';
    ELSIF v_zone IS NULL OR upper(v_zone) IN ('', 'UTC', 'GMT') THEN
        RETURN NULL;
    ELSIF v_zone !~* '^([a-z_]{2,20}(/[a-z_-]{1,30}){1,2}|Etc/GMT[+-]?(1[0-4]|[0-9]))$' OR NOT pglimit.is_zone(v_zone) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('zone is %s, must be UTC or an IANA name that this server knows', to_json(left(p_zone, 80))),
            HINT    = 'Write it like Europe/Berlin.';
    END IF;
    RETURN v_zone;
END $$;
