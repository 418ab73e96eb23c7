-- Reads a sheet's cells as spreadsheets format them in any country. A cell with two
-- readings is settled by the rest of its column, or else refused.

-- Returns the point or the comma if a column's numbers show that it separates thousands:
-- it stands twice in one number, or the other one is the decimal mark.
CREATE FUNCTION pglimit.thousands_mark(p_cells text[]) RETURNS text
LANGUAGE sql IMMUTABLE
BEGIN ATOMIC
    SELECT min(mark)
    FROM unnest(p_cells) AS cell, (VALUES ('.', ','), (',', '.')) AS marks (mark, other)
    WHERE cell ~ format('[%1$s][0-9]+[%1$s]|[%2$s][0-9]{1,2}$', mark, other)
    HAVING count(DISTINCT mark) = 1;
END;

-- Reads a whole number. 1.500 is 1500 in Berlin and 1.5 in Boston, so a single point or
-- comma before three digits must be one of p_marks, which are known to separate thousands.
CREATE FUNCTION pglimit.sheet_number(p_cell text, p_marks text) RETURNS bigint
LANGUAGE plpgsql IMMUTABLE
SET standard_conforming_strings = on AS $$
DECLARE
    v_cell   text COLLATE "C" := p_cell;
    v_number numeric;
BEGIN
    IF v_cell ~ '^[0-9]{1,3}[.,][0-9]{3}$' AND strpos(p_marks, substr(v_cell, length(v_cell) - 3, 1)) = 0 THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('max_requests "%s" could have a thousands separator or a decimal mark', p_cell),
            HINT    = 'Format the column as a plain number, with no separator.';
    ELSIF length(v_cell) > 40 THEN
        v_number := NULL;
    ELSIF v_cell ~ '^[0-9]+([.,][0-9]+)?[Ee][+-]?[0-9]{1,3}$' THEN
        -- Excel shows a number of twelve digits or more as its first six.
        IF v_cell ~ '^[0-9][.,][0-9]{4}[1-9]E\+1[1-4]$' THEN
            RAISE invalid_parameter_value USING
                MESSAGE = format('max_requests "%s" is a long number that the spreadsheet has rounded', p_cell),
                HINT    = 'Format the column as a plain number, and save the file again.';
        END IF;
        v_number := replace(v_cell, ',', '.');
    ELSE
        -- Plain digits, groups of three, or India's groups of two; then a fraction of zeros.
        v_number := regexp_replace((regexp_match(v_cell,
            '^\+?([1-9][0-9]{0,2}(?:(?:,[0-9]{3})+|(?:\.[0-9]{3})+|(?:[ _\u00a0\u2009\u202f''\u2019][0-9]{3})+)'
            '|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}|[0-9]+)(?:[.,]0+)?$'))[1], '[^0-9]', '', 'g');
    END IF;

    IF v_number IS NULL OR v_number <> trunc(v_number) OR v_number > pglimit.highest_limit() THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('max_requests is %s, must be a whole number from 0 to %s',
                             coalesce('"' || left(p_cell, 80) || '"', 'empty'), pglimit.highest_limit());
    END IF;
    RETURN v_number;
END $$;

-- Reads at_least. Spreadsheets write TRUE and FALSE in their own language.
CREATE FUNCTION pglimit.sheet_flag(p_cell text) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    v_word text := lower(p_cell COLLATE "C");
BEGIN
    IF v_word = ANY ('{true,t,yes,y,1,x,wahr,vrai,verdadero,verdadeiro,vero,waar}') THEN
        RETURN true;
    ELSIF v_word IS NULL OR v_word = ANY ('{false,f,no,n,0,-,falsch,faux,falso,onwaar}') THEN
        RETURN false;
    END IF;
    RAISE invalid_parameter_value USING MESSAGE = format('at_least is "%s", must be yes, no or empty', left(p_cell, 80));
END $$;

-- Refuses a key, workspace or plan that the spreadsheet has replaced with something else.
CREATE FUNCTION pglimit.check_sheet_name(p_cell text) RETURNS void
LANGUAGE plpgsql IMMUTABLE
SET standard_conforming_strings = on AS $$
BEGIN
    IF p_cell ~ '^[0-9]([.,][0-9]+)?E\+[0-9]+$' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('"%s" is a long ID that the spreadsheet has rounded', left(p_cell, 80)),
            HINT    = 'Format the column as text, and enter the IDs again.';
    ELSIF p_cell ~ '^#(N/[AD]|NV|\S+[!?])$' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('"%s" is the error of a formula, not an ID', left(p_cell, 80)),
            HINT    = 'Mend the formula in that cell, or delete the row.';
    END IF;
END $$;

-- Returns each way to read the date at the start of a cell, as year-month-day, with the text
-- after it. A date whose spelling leaves its order open has its separator, and others have NULL.
CREATE FUNCTION pglimit.date_readings(p_cell text) RETURNS TABLE (day text, date_order text, separator text, rest text)
LANGUAGE plpgsql
SET standard_conforming_strings = on AS $$
DECLARE
    v_text  text COLLATE "C" := regexp_replace(left(p_cell, 200), '[' || pglimit.blank_characters() || ']+', ' ', 'g');
    v_parts text[];
    v_named boolean;
BEGIN
    v_text  := regexp_replace(v_text, '^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ', '', 'i');
    v_text  := regexp_replace(v_text, '^(20\d\d)(\d\d)(\d\d)(?!\d)', '\1-\2-\3');
    v_parts := regexp_match(v_text,
        '^(\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?([-/.] ?| |(?=[a-z]))(\d\d?|[a-z]{3,9})(?:st|nd|rd|th)?(?:[-/.,]{1,2} ?| |(?<=[a-z]))(\d{1,4})(?![\d:])(.*)$', 'i');
    v_named := v_parts[1] || v_parts[3] ~* '[a-z]';

    RETURN QUERY
    SELECT format('%s-%s-%s', n.year, to_char(n.month, 'FM00'), to_char(n.day, 'FM00')), o.name,
           CASE WHEN NOT v_named AND length(v_parts[1]) <= 2 THEN left(v_parts[2], 1) END, v_parts[5]
    FROM (VALUES ('DMY', v_parts[4], v_parts[3], v_parts[1]),
                 ('MDY', v_parts[4], v_parts[1], v_parts[3]),
                 ('YMD', v_parts[1], v_parts[3], v_parts[4])) AS o (name, year, month, day),
    LATERAL (SELECT CASE WHEN o.year ~ '^\d\d(\d\d)?$' THEN right('20' || o.year, 4)::integer END,
                    CASE WHEN NOT v_named THEN CASE WHEN length(o.month) <= 2 THEN o.month::integer END
                         ELSE (SELECT m FROM generate_series(1, 12) AS m
                               WHERE starts_with(to_char(make_date(2000, m, 1), 'month'), lower(o.month COLLATE "C"))) END,
                    CASE WHEN length(o.day) <= 2 THEN o.day::integer END) AS n (year, month, day)
    WHERE n.year IS NOT NULL AND n.month BETWEEN 1 AND 12 AND n.day BETWEEN 1 AND 31
      -- A short year comes first only among numbers, and only if it is not over: 14/03/31 is not in 2014.
      AND (o.name <> 'YMD' OR length(o.year) = 4 OR NOT v_named AND n.year >= extract(year FROM pglimit.clock()) - 1);
END $$;

-- Returns the orders that fit every date of a column, for each separator by itself, as in "/DMY".
-- 14.03.2099 says nothing about 04/05/2099, which somebody else may have typed.
CREATE FUNCTION pglimit.date_orders(p_cells text[]) RETURNS text[]
LANGUAGE sql
BEGIN ATOMIC
    WITH readings AS (
        SELECT cell, r.separator, r.date_order
        FROM (SELECT DISTINCT unnest(p_cells)) AS c (cell), pglimit.date_readings(cell) AS r WHERE r.separator IS NOT NULL
    )
    SELECT ARRAY(SELECT separator || date_order FROM readings r GROUP BY separator, date_order
                 HAVING count(*) = (SELECT count(DISTINCT cell) FROM readings WHERE separator = r.separator));
END;

-- Returns an expiry in the spelling that read_expiry takes, or NULL for none. A date alone stays
-- alone. p_order is the order that the person gave, and p_orders are those that fit the column.
CREATE FUNCTION pglimit.year_first(p_cell text, p_order text, p_orders text[]) RETURNS text
LANGUAGE plpgsql
SET standard_conforming_strings = on AS $$
DECLARE
    v_days    text[];
    v_settled text[];
    v_rest    text;
BEGIN
    IF p_cell IS NULL OR lower(p_cell COLLATE "C") = ANY (ARRAY['never', 'none', 'no expiry', 'permanent', 'null', 'n/a', '-']) THEN
        RETURN NULL;
    END IF;

    SELECT array_agg(DISTINCT r.day), array_agg(DISTINCT r.day) FILTER (WHERE r.separator || r.date_order = ANY (p_orders)), min(r.rest)
    INTO v_days, v_settled, v_rest
    FROM pglimit.date_readings(p_cell) AS r WHERE r.separator IS NULL OR r.date_order = coalesce(p_order, r.date_order);
    IF v_days IS NULL AND p_cell ~ '^[0-9]{5}([.,][0-9]+)?$' THEN
        -- Workbooks count these from 1900 or from 1904, and the file does not say which.
        RAISE invalid_datetime_format USING
            MESSAGE = format('expires_at "%s" is a spreadsheet''s day number, not a date', left(p_cell, 80)),
            HINT    = 'Format the column as yyyy-mm-dd hh:mm, and save the file again.';
    ELSIF v_days IS NULL THEN
        RAISE invalid_datetime_format USING
            MESSAGE = format('expires_at "%s" is not a date%s', left(p_cell, 80), ' in the order ' || p_order),
            HINT    = 'Write it like 2030-03-14 18:00 or 14 Mar 2030, or leave it empty for no expiry.';
    ELSIF cardinality(v_days) > 1 AND cardinality(v_settled) IS DISTINCT FROM 1 THEN
        RAISE invalid_datetime_format USING
            MESSAGE = format('expires_at "%s" could be %s, and the other dates do not settle the order of day and month',
                             left(p_cell, 80), array_to_string(v_days, ' or ')),
            HINT    = 'Pass date_order => ''DMY'' or ''MDY'', or format the column as yyyy-mm-dd hh:mm.';
    END IF;

    v_rest := regexp_replace(v_rest, '^\.?(?:,? (?:at )?|T(?=\d))?', '', 'i');
    v_rest := regexp_replace(v_rest, '^(\d\d?)( ?[AP]M)', '\1:00\2', 'i');
    v_rest := regexp_replace(v_rest, '^(\d\d?)\.(\d\d)(?![.\d])', '\1:\2');
    -- In a sheet, UTC+2 is east of Greenwich, as it is everywhere but in POSIX.
    v_rest := regexp_replace(v_rest, '(?:UTC|GMT) ?(?=[+-])', '', 'i');
    RETURN concat_ws(' ', coalesce(v_settled[1], v_days[1]), nullif(v_rest, ''));
END $$;

-- Reads what year_first returned. A date alone lasts to its last second, in p_zone or else in UTC.
CREATE FUNCTION pglimit.sheet_expiry(p_text text, p_zone text, OUT expires_at timestamptz, OUT is_whole_day boolean)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    is_whole_day := strpos(p_text, ' ') = 0;
    IF p_zone IS NULL AND p_text ~* ' [0-9:.]+( ?[AP]M)?$' THEN
        RAISE invalid_datetime_format USING
            MESSAGE = format('expires_at "%s" has no time zone', left(p_text, 80)),
            HINT    = 'Pass the zone of the sheet''s times, as in time_zone => ''Europe/Berlin''.';
    END IF;
    expires_at := CASE WHEN is_whole_day THEN pglimit.read_expiry(p_text || ' 23:59:59', coalesce(p_zone, 'UTC'))
                       ELSE pglimit.read_expiry(p_text, p_zone) END;
END $$;
