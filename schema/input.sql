-- How names and times are read from what people type or paste. Each function
-- returns the value in its stored form, or raises an error with a hint.

-- Sums of many limits or costs of this size still fit in a bigint.
CREATE FUNCTION pglimit.highest_limit() RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN 1000000000000000;

-- Unicode's control and format characters, as the inside of a bracket expression.
-- In SQL_ASCII, anything above 127 would match single bytes of other characters.
CREATE FUNCTION pglimit.invisible_characters() RETURNS text
LANGUAGE sql IMMUTABLE
RETURN '\u0001-\u001f\u007f' || CASE getdatabaseencoding() WHEN 'UTF8' THEN
       '\u0080-\u009f\u00ad\u0600-\u0605\u061c\u06dd\u070f\u0890\u0891\u08e2\u180e\u200b-\u200f'
       '\u202a-\u202e\u2060-\u2064\u2066-\u206f\ufeff\ufff9-\ufffb\U000110bd\U000110cd\U00013430-\U0001343f'
       '\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0001\U000e0020-\U000e007f' ELSE '' END;

-- The invisible characters and Unicode's white space, in the same form.
CREATE FUNCTION pglimit.blank_characters() RETURNS text
LANGUAGE sql IMMUTABLE
RETURN ' ' || pglimit.invisible_characters() || CASE getdatabaseencoding() WHEN 'UTF8' THEN
       '\u00a0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000' ELSE '' END;

-- The text without blanks at its ends, or NULL if nothing else is there.
CREATE FUNCTION pglimit.trimmed(p_text text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN nullif(regexp_replace(regexp_replace(p_text COLLATE "C", '^[' || pglimit.blank_characters() || ']+', ''),
                             '[' || pglimit.blank_characters() || ']+$', ''), '');

CREATE FUNCTION pglimit.stored_name(name text) RETURNS text
LANGUAGE plpgsql IMMUTABLE
SET standard_conforming_strings = on AS $$
DECLARE
    v_name      text  := pglimit.trimmed(name);
    v_bytes     bytea := convert_to(v_name, 'UTF8');
    v_invisible text  := substring(v_name COLLATE "C" FROM '[' || pglimit.invisible_characters() || ']');
BEGIN
    -- An invisible character usually comes from a paste, and is not part of the name.
    IF v_invisible IS NOT NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('%s holds the invisible character U+%s at position %s', to_json(left(v_name, 80)),
                             regexp_replace('000' || upper(to_hex(ascii(v_invisible))), '^0*(.{4,})$', '\1'),
                             strpos(v_name, v_invisible)),
            HINT    = 'Type it again. If the character belongs there, give the SHA-256 of the name in hex, as the limiter stores it.';
    END IF;
    RETURN CASE WHEN length(v_bytes) > 256 THEN encode(sha256(v_bytes), 'hex') ELSE v_name END;
END $$;
COMMENT ON FUNCTION pglimit.stored_name IS 'A key or workspace as the tables hold it: without blanks at its ends, and as its SHA-256 if it is over 256 bytes.';

-- Reads the subject of an edit, which is either one key or one workspace.
CREATE FUNCTION pglimit.read_subject(INOUT key text, INOUT workspace text)
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    key       := pglimit.stored_name(key);
    workspace := pglimit.stored_name(workspace);
    IF key IS NULL AND workspace IS NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'key and workspace are both empty',
            HINT    = 'Give an API key''s ID as key, or a workspace as workspace.';
    ELSIF key IS NOT NULL AND workspace IS NOT NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('both key "%s" and workspace "%s" are given', key, workspace),
            HINT    = 'Give the key alone for that one key, or the workspace alone for all of its keys.';
    END IF;
END $$;

CREATE FUNCTION pglimit.subject_in_words(p_key text, p_workspace text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN coalesce('key "' || p_key, 'workspace "' || p_workspace) || '"';

-- Returns the policy of that name. The name may be left out while there is only one
-- policy. The row is not locked, so an uncommitted edit cannot delay a starting instance.
CREATE FUNCTION pglimit.read_policy(p_name text) RETURNS pglimit.policies
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_name   text := lower(pglimit.trimmed(p_name) COLLATE "C");
    v_policy pglimit.policies;
BEGIN
    IF v_name IS NULL THEN
        v_name := (SELECT min(name) FROM pglimit.policies HAVING count(*) = 1);
    END IF;
    SELECT * INTO v_policy FROM pglimit.policies p WHERE p.name = v_name;
    IF NOT FOUND THEN
        RAISE invalid_parameter_value USING
            MESSAGE = coalesce('there is no policy "' || left(v_name, 80) || '"', 'policy is missing'),
            HINT    = coalesce('Name one of these as policy: ' || (SELECT string_agg(name, ', ' ORDER BY name) FROM pglimit.policies) || '.',
                               'No policy is declared yet. The application declares its own when it starts.');
    END IF;
    RETURN v_policy;
END $$;

-- Reads a time that means the same in every session: year first, with a time of
-- day, and with a zone of its own or else p_zone. It refuses two forms that PostgreSQL
-- accepts: "IST", which names three zones, and "UTC+2", which it puts west of Greenwich.
CREATE FUNCTION pglimit.read_expiry(p_text text, p_zone text) RETURNS timestamptz
LANGUAGE plpgsql STABLE
SET standard_conforming_strings = on AS $$
DECLARE
    v_text  text   := regexp_replace(pglimit.trimmed(p_text), '[' || pglimit.blank_characters() || ']+', ' ', 'g');
    v_parts text[] := regexp_match(v_text, '^(\d{4}[-/.]\d\d?[-/.]\d\d?)(?:[ T](\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AP]M\M)?))?(.*)$', 'i');
    v_zone  text   := coalesce(pglimit.trimmed(v_parts[3]), pglimit.trimmed(p_zone));
    v_fault text;
    v_local timestamp;
    v_at    timestamptz;
BEGIN
    -- A date has a year of four digits, or three numbers. Without either, this is a length of time or a word.
    IF v_text !~ '\d{4}|\d[-/.]\w+[-/.]\d' THEN
        RAISE invalid_datetime_format USING
            MESSAGE = format('expires_at "%s" is not a date and time', left(v_text, 80)),
            HINT    = 'For a time from now, write now() + interval ''1 hour''. Write a fixed one like 2030-03-04 18:00 UTC.';
    END IF;
    v_fault := CASE
        WHEN v_text IS NULL     THEN NULL
        WHEN v_parts IS NULL    THEN 'is not written as year-month-day, so its day and month could be misread'
        WHEN v_parts[2] IS NULL THEN 'has no time of day and time zone'
        WHEN v_zone IS NULL     THEN 'has no time zone'
        WHEN v_zone !~* '^(Z|UTC|GMT|[+-]\d\d?(:?\d\d)?|[a-z]+(/[a-z_-]+)+)$' THEN format('has the unclear time zone "%s"', left(v_zone, 80))
    END;
    IF v_fault IS NULL THEN
        v_local := v_parts[1] || ' ' || v_parts[2];
        v_at    := v_parts[1] || ' ' || v_parts[2] || ' ' || v_zone;
        -- PostgreSQL takes the later of two readings of a time that summer time skips or repeats.
        IF v_zone LIKE '%/%' THEN
            IF v_at AT TIME ZONE v_zone <> v_local OR (v_at - interval '1 hour') AT TIME ZONE v_zone = v_local THEN
                v_fault := format('is skipped or repeated when the clocks change in %s', v_zone);
            END IF;
        END IF;
    END IF;
    IF v_fault IS NOT NULL THEN
        RAISE invalid_datetime_format USING
            MESSAGE = format('expires_at "%s" %s', left(v_text, 80), v_fault),
            HINT    = 'Write it like 2030-03-04 18:00 UTC, 2030-03-04 18:00+02 or 2030-03-04 18:00 Europe/Berlin.';
    END IF;
    RETURN v_at;
END $$;

-- A time in the session's zone, in a form that nobody can misread.
CREATE FUNCTION pglimit.time_in_words(p_at timestamptz) RETURNS text
LANGUAGE sql STABLE
RETURN to_char(p_at, 'FMDay FMDD FMMonth YYYY, HH24:MI:SS "UTC"TZH:TZM');
