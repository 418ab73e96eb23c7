-- Loading overrides from a spreadsheet. The sheet arrives as one text, because
-- COPY has to be told the delimiter and the columns, and reads times by the
-- session's date style and zone.

-- Sets an override for each record. One exception handler covers all rows, because a
-- subtransaction for each would slow other sessions' snapshots until this one commits.
CREATE FUNCTION pglimit.load_records(p_records pglimit.sheet_record[], p_delimiter text, p_zone text, p_order text)
RETURNS TABLE (row_number integer, change pglimit.limit_change)
LANGUAGE plpgsql AS $$
DECLARE
    r            pglimit.sheet_record;
    v_marks      text;
    v_orders     text[];
    v_described  integer; -- the first row that has a plan beside its key or workspace
    v_expiry     record;
    v_whole_days boolean;
    v_hint       text;
BEGIN
    -- A comma that separates the cells is not the decimal mark.
    SELECT concat(p_delimiter, pglimit.thousands_mark(array_agg(s.max_requests))), pglimit.date_orders(array_agg(s.expires_at)),
           min(s.row_number) FILTER (WHERE s.plan IS NOT NULL AND coalesce(s.key, s.workspace) IS NOT NULL)
    INTO v_marks, v_orders, v_described FROM unnest(p_records) AS s;

    -- A row that repeats an earlier one in every cell is loaded once.
    FOR r IN
        SELECT min(s.row_number), s.key, s.workspace, s.plan, s.policy, s.max_requests, s.at_least, s.expires_at, s.reason
        FROM unnest(p_records) AS s GROUP BY 2, 3, 4, 5, 6, 7, 8, 9 ORDER BY 1
    LOOP
        row_number := r.row_number;
        IF v_described IS NOT NULL THEN
            -- The column says which plan each customer is on. A missing key must not change that whole plan.
            IF r.plan IS NOT NULL AND coalesce(r.key, r.workspace) IS NULL THEN
                RAISE invalid_parameter_value USING
                    MESSAGE = format('plan "%s" stands alone here, but beside a key or workspace in row %s', left(r.plan, 80), v_described),
                    HINT    = 'Fill in this row''s key or workspace. To change the whole plan, use a sheet that has plans only in rows of their own.';
            END IF;
            r.plan := NULL;
        END IF;
        PERFORM pglimit.check_sheet_name(coalesce(r.key, r.workspace, r.plan));
        v_expiry     := pglimit.sheet_expiry(pglimit.year_first(r.expires_at, p_order, v_orders), p_zone);
        v_whole_days := v_whole_days OR v_expiry.is_whole_day;
        change       := pglimit.put_override(r.key, r.workspace, r.policy, pglimit.sheet_number(r.max_requests, v_marks),
                                             v_expiry.expires_at, r.reason, r.plan, pglimit.sheet_flag(r.at_least));
        RETURN NEXT;
    END LOOP;

    IF v_described IS NOT NULL THEN
        RAISE NOTICE 'the column "plan" is left out, because it stands beside keys or workspaces: no plan''s limit is changed';
    END IF;
    IF v_whole_days THEN
        RAISE NOTICE 'an expiry with no time of day lasts to the end of that day in %', coalesce(p_zone, 'UTC');
    END IF;
EXCEPTION WHEN data_exception THEN
    GET STACKED DIAGNOSTICS v_hint = PG_EXCEPTION_HINT;
    PERFORM pglimit.refuse_row(row_number, SQLSTATE, SQLERRM, v_hint);
END $$;

-- Refuses two rows that set the same override. p_rows holds the row of each change.
CREATE FUNCTION pglimit.check_no_rival_rows(p_changes pglimit.limit_change[], p_rows integer[]) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_twice record;
BEGIN
    SELECT c.key, c.workspace, c.plan, c.policy, array_agg(p_rows[c.ordinality] ORDER BY c.ordinality) AS numbers INTO v_twice
    FROM unnest(p_changes) WITH ORDINALITY AS c
    GROUP BY c.key, c.workspace, c.plan, c.policy, c.expires_at IS NULL HAVING count(*) > 1
    ORDER BY numbers LIMIT 1;
    IF FOUND THEN
        RAISE cardinality_violation USING
            MESSAGE = format('rows %s and %s both set policy "%s" of %s', v_twice.numbers[1], v_twice.numbers[2],
                             v_twice.policy, pglimit.override_subject_in_words(v_twice.key, v_twice.workspace, v_twice.plan)),
            HINT    = 'Keep one of them. Nothing was loaded.';
    END IF;
END $$;

-- Gives one warning for all the subjects that may be mistyped.
CREATE FUNCTION pglimit.warn_of_idle_rows(p_changes pglimit.limit_change[], p_rows integer[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    v_idle text[] := ARRAY(
        SELECT format('%s (row %s)', pglimit.override_subject_in_words(c.key, c.workspace, c.plan), min(p_rows[c.ordinality]))
        FROM unnest(p_changes) WITH ORDINALITY AS c
        GROUP BY c.key, c.workspace, c.plan HAVING NOT pglimit.has_recent_traffic(c.key, c.workspace, c.plan)
        ORDER BY min(c.ordinality));
BEGIN
    IF v_idle <> '{}' THEN
        RAISE WARNING 'these have no recent traffic: %', pglimit.list_in_words(v_idle, 300)
            USING HINT = 'Their limits are set. Check the spelling: letter case matters, a key goes by its ID, '
                         'and a spreadsheet drops the zeros at the start of a number.';
    END IF;
END $$;

CREATE FUNCTION pglimit.load_overrides(sheet text, time_zone text DEFAULT NULL, date_order text DEFAULT NULL)
RETURNS SETOF pglimit.limit_change
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET lock_timeout = '2s'
SET jit = off
SET standard_conforming_strings = on AS $$
DECLARE
    v_order     text := upper(pglimit.trimmed(date_order) COLLATE "C");
    v_delimiter text;
    v_records   pglimit.sheet_record[];
    v_changes   pglimit.limit_change[];
    v_rows      integer[];
BEGIN
    IF octet_length(sheet) > 1000000 THEN
        RAISE program_limit_exceeded USING
            MESSAGE = format('the sheet has %s bytes, must have at most 1000000', octet_length(sheet)),
            HINT    = 'Load it in parts.';
    ELSIF v_order NOT IN ('DMY', 'MDY', 'YMD') THEN
        RAISE invalid_parameter_value USING MESSAGE = format('date_order is %L, must be DMY, MDY or YMD', left(date_order, 80));
    ELSIF sheet ~ '^\u00ef\u00bb\u00bf' AND getdatabaseencoding() = 'UTF8' THEN
        RAISE bad_copy_file_format USING
            MESSAGE = 'the sheet is UTF-8, but was read in another encoding',
            HINT    = 'In psql, enter \encoding UTF8 and read the file again.';
    END IF;

    sheet       := regexp_replace(replace(sheet, convert_from('\xefbbbf', 'UTF8'), ''), '\r+\n|\r', E'\n', 'g');
    v_delimiter := pglimit.sheet_delimiter(sheet);
    IF v_delimiter IS NULL THEN
        RAISE bad_copy_file_format USING
            MESSAGE = CASE WHEN pglimit.trimmed(sheet) IS NULL THEN 'the sheet is empty' ELSE 'the sheet has no header row with a column max_requests' END,
            HINT    = 'Save it as CSV UTF-8, not as a workbook or Unicode Text, with a row that names max_requests, and key, workspace or plan.';
    END IF;

    v_records := ARRAY(SELECT r FROM pglimit.sheet_records(sheet, v_delimiter) AS r);
    IF v_records = '{}' THEN
        RAISE bad_copy_file_format USING MESSAGE = 'the sheet has no rows below its header';
    END IF;

    SELECT array_agg(change), array_agg(row_number) INTO v_changes, v_rows
    FROM pglimit.load_records(v_records, v_delimiter, pglimit.trimmed(time_zone), v_order);
    PERFORM pglimit.check_no_rival_rows(v_changes, v_rows);
    PERFORM pglimit.warn_of_idle_rows(v_changes, v_rows);
    RETURN QUERY SELECT * FROM unnest(v_changes);
END $$;
COMMENT ON FUNCTION pglimit.load_overrides IS 'Sets an override for each row of a CSV text, or for none. time_zone is for expiries that name none, and date_order (DMY or MDY) for dates such as 03/04/2030. Returns the old and the new limits.';
