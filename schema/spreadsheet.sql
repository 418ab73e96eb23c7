-- Loading overrides from a spreadsheet. The sheet arrives as one text, because
-- COPY has to be told the delimiter and the columns, and reads times by the
-- session's date style and zone.

-- Splits CSV into rows of trimmed cells, NULL where empty. A quoted cell may hold
-- delimiters, line breaks and doubled quotes, and may have spaces around it.
CREATE FUNCTION pglimit.sheet_rows(p_sheet text, p_delimiter text) RETURNS TABLE (row_number integer, cells text[])
LANGUAGE plpgsql IMMUTABLE
SET standard_conforming_strings = on AS $$
DECLARE
    v_token text;
    v_cell  text;
BEGIN
    row_number := 1;
    FOR v_token IN
        SELECT m[1] FROM regexp_matches(p_sheet || E'\n',
            format('(?:[ \u00a0]*"(?:[^"]|"")*")?[^%1$s\n]*[%1$s\n]', p_delimiter), 'g') AS m
    LOOP
        v_cell := pglimit.trimmed(left(v_token, -1));
        IF v_cell ~ '^"(?:[^"]|"")*"$' THEN
            v_cell := pglimit.trimmed(replace(substr(left(v_cell, -1), 2), '""', '"'));
        ELSIF v_cell LIKE '"%' THEN
            RAISE bad_copy_file_format USING
                MESSAGE = format('row %s: a quote is not closed at the end of the cell %s', row_number, to_json(left(v_cell, 80))),
                HINT    = 'Save the file again from the spreadsheet, as CSV UTF-8.';
        END IF;
        cells := array_append(cells, v_cell);
        IF right(v_token, 1) = E'\n' THEN
            RETURN NEXT;
            row_number := row_number + 1;
            cells      := NULL;
        END IF;
    END LOOP;
END $$;

-- Returns a header's cells as column names. An unknown one is refused, because a
-- misspelt expires_at would otherwise make every override a standing one.
CREATE FUNCTION pglimit.sheet_columns(p_cells text[]) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    v_known   text[] := '{key,workspace,policy,max_requests,expires_at,reason}';
    v_columns text[] := ARRAY(SELECT lower(regexp_replace(cell COLLATE "C", '[' || pglimit.blank_characters() || '-]+', '_', 'g'))
                              FROM unnest(p_cells) AS cell);
    v_column  text;
BEGIN
    FOREACH v_column IN ARRAY array_remove(v_columns, NULL) LOOP
        IF v_column <> ALL (v_known) OR cardinality(array_positions(v_columns, v_column)) > 1 THEN
            RAISE bad_copy_file_format USING
                MESSAGE = format('the column "%s" is %s', left(v_column, 80),
                                 CASE WHEN v_column = ANY (v_known) THEN 'there twice' ELSE 'unknown' END),
                HINT    = format('Rename or delete it. The columns are %s.', array_to_string(v_known, ', '));
        END IF;
    END LOOP;
    RETURN v_columns;
END $$;

-- Reads a whole number as spreadsheets format it. 1.500 is 1500 in Berlin and 1.5
-- in Boston, so a single point or comma before three digits is refused. The exception
-- is a sheet whose cells that character separates, since it cannot be the decimal mark there.
CREATE FUNCTION pglimit.sheet_number(p_cell text, p_delimiter text) RETURNS bigint
LANGUAGE plpgsql IMMUTABLE
SET standard_conforming_strings = on AS $$
DECLARE
    v_parts  text[] := regexp_match(p_cell COLLATE "C",
        '^([0-9]+|[1-9][0-9]{0,2}(?:(?:,[0-9]{3})+|(?:\.[0-9]{3})+|(?:[ \u00a0\u2009\u202f''\u2019][0-9]{3})+))([.,]00?)?$');
    v_digits text   := regexp_replace(v_parts[1], '[^0-9]', '', 'g');
BEGIN
    IF p_cell ~ '^[0-9]{1,3}[.,][0-9]{3}$' AND strpos(p_cell, p_delimiter) = 0 THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('max_requests "%s" could have a thousands separator or a decimal mark', p_cell),
            HINT    = 'Format the column as a plain number, with no separator.';
    ELSIF v_digits IS NULL OR length(v_digits) > 20 OR v_digits::numeric > pglimit.highest_limit() THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('max_requests is %s, must be a whole number from 0 to %s',
                             coalesce('"' || left(p_cell, 80) || '"', 'empty'), pglimit.highest_limit());
    END IF;
    RETURN v_digits;
END $$;

CREATE FUNCTION pglimit.load_row(p_columns text[], p_cells text[], p_delimiter text, p_zone text) RETURNS pglimit.limit_change
LANGUAGE plpgsql
SET standard_conforming_strings = on AS $$
DECLARE
    v_row   jsonb := (SELECT jsonb_object_agg(coalesce(name, ''), cell) FROM unnest(p_columns, p_cells) AS c (name, cell) WHERE cell IS NOT NULL);
    v_name  text  := coalesce(v_row ->> 'key', v_row ->> 'workspace');
    v_next  text  := p_cells[array_position(p_columns, 'max_requests') + 1];
BEGIN
    IF v_row ? '' OR cardinality(p_cells) > cardinality(p_columns) THEN
        RAISE bad_copy_file_format USING
            MESSAGE = format('the cell %s has no column name above it', to_json(left(coalesce(v_row ->> '', ''), 80))),
            HINT    = format('A cell that holds %s needs quotes around it.', to_json(p_delimiter));
    ELSIF p_delimiter = ',' AND v_next = v_row ->> 'reason' AND (v_row ->> 'max_requests') || ',' || v_next ~ '^[1-9][0-9]{0,2},[0-9]00$' THEN
        RAISE bad_copy_file_format USING
            MESSAGE = format('%s,%s could be one number, or a limit and its reason', v_row ->> 'max_requests', v_next),
            HINT    = 'Write the number with no separator, or add a word to the reason.';
    ELSIF v_name ~ '^[0-9]([.,][0-9]+)?E\+[0-9]+$' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('"%s" is a long ID that the spreadsheet has rounded', v_name),
            HINT    = 'Format the column as text, and enter the IDs again.';
    ELSIF v_name ~ '^#(N/[AD]|NV|\S+[!?])$' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('"%s" is the error of a formula, not an ID', left(v_name, 80)),
            HINT    = 'Mend the formula in that cell, or delete the row.';
    END IF;
    RETURN pglimit.put_override(v_row ->> 'key', v_row ->> 'workspace', v_row ->> 'policy',
                                pglimit.sheet_number(v_row ->> 'max_requests', p_delimiter),
                                pglimit.read_expiry(v_row ->> 'expires_at', p_zone), v_row ->> 'reason');
END $$;

-- Loads each row below the header. One exception handler covers all rows, because a
-- subtransaction for each would slow other sessions' snapshots until this one commits.
CREATE FUNCTION pglimit.load_rows(p_sheet text, p_delimiter text, p_zone text)
RETURNS TABLE (row_number integer, change pglimit.limit_change)
LANGUAGE plpgsql AS $$
DECLARE
    v_cells   text[];
    v_columns text[];
    v_hint    text;
BEGIN
    FOR row_number, v_cells IN SELECT * FROM pglimit.sheet_rows(p_sheet, p_delimiter) LOOP
        -- Blank rows are skipped, and so is a title: a row with one cell above the header.
        CONTINUE WHEN cardinality(array_remove(v_cells, NULL)) < CASE WHEN v_columns IS NULL THEN 2 ELSE 1 END;
        IF v_columns IS NULL THEN
            v_columns := pglimit.sheet_columns(v_cells);
        ELSE
            change := pglimit.load_row(v_columns, v_cells, p_delimiter, p_zone);
            RETURN NEXT;
        END IF;
    END LOOP;
EXCEPTION WHEN data_exception THEN
    GET STACKED DIAGNOSTICS v_hint = PG_EXCEPTION_HINT;
    RAISE USING ERRCODE = SQLSTATE, MESSAGE = concat('row ' || row_number || ': ', SQLERRM), HINT = ltrim(v_hint || ' Nothing was loaded.');
END $$;

CREATE FUNCTION pglimit.load_overrides(sheet text, time_zone text DEFAULT NULL) RETURNS SETOF pglimit.limit_change
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp
SET lock_timeout = '2s'
SET standard_conforming_strings = on AS $$
DECLARE
    v_delimiter text;
    v_changes   pglimit.limit_change[];
    v_numbers   integer[];
    v_twice     record;
BEGIN
    IF octet_length(sheet) > 1000000 THEN
        RAISE program_limit_exceeded USING
            MESSAGE = format('the sheet has %s bytes, must have at most 1000000', octet_length(sheet)),
            HINT    = 'Load it in parts.';
    END IF;

    -- Every sheet has a column max_requests, so the character beside that name is the delimiter.
    sheet       := regexp_replace(regexp_replace(sheet, '^\ufeff', ''), '\r\n?', E'\n', 'g');
    v_delimiter := substring(substring(sheet FROM '(?in)[,;|\t][" \u00a0]*max.requests|^[" \u00a0]*max.requests[" \u00a0]*[,;|\t]') FROM '[,;|\t]');
    IF v_delimiter IS NULL THEN
        RAISE bad_copy_file_format USING
            MESSAGE = CASE WHEN pglimit.trimmed(sheet) IS NULL THEN 'the sheet is empty' ELSE 'the sheet has no header row with a column max_requests' END,
            HINT    = 'Save it as CSV UTF-8, with a first row that names max_requests, and key or workspace.';
    END IF;

    SELECT array_agg(change), array_agg(row_number) INTO v_changes, v_numbers FROM pglimit.load_rows(sheet, v_delimiter, time_zone);
    IF v_changes IS NULL THEN
        RAISE bad_copy_file_format USING MESSAGE = 'the sheet has no rows below its header';
    END IF;

    SELECT c.key, c.workspace, c.policy, array_agg(v_numbers[c.ordinality] ORDER BY c.ordinality) AS numbers INTO v_twice
    FROM unnest(v_changes) WITH ORDINALITY AS c
    GROUP BY c.key, c.workspace, c.policy, c.expires_at IS NULL HAVING count(*) > 1
    ORDER BY numbers LIMIT 1;
    IF FOUND THEN
        RAISE cardinality_violation USING
            MESSAGE = format('rows %s and %s both set policy "%s" of %s', v_twice.numbers[1], v_twice.numbers[2],
                             v_twice.policy, pglimit.subject_in_words(v_twice.key, v_twice.workspace)),
            HINT    = 'Keep one of them. Nothing was loaded.';
    END IF;
    RETURN QUERY SELECT * FROM unnest(v_changes);
END $$;
COMMENT ON FUNCTION pglimit.load_overrides IS 'Sets an override for each row of a CSV text, or for none. time_zone is for expiries that name none. Returns the old and the new limits.';
