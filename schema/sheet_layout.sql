-- Finds the table in a sheet: its delimiter, its header, the columns that mean
-- something here, and the rows that hold data. What is left out is named in a notice.

-- Every sheet has a column max_requests, so the character beside that cell is the delimiter.
CREATE FUNCTION pglimit.sheet_delimiter(p_sheet text) RETURNS text
LANGUAGE sql IMMUTABLE
BEGIN ATOMIC
    SELECT delimiter
    FROM unnest(ARRAY[',', ';', E'\t', '|']) AS delimiter,
         concat(E'[" \\u00a0]*max[-_. \\n\\u00a0]*requests[" *:\\u00a0]*') AS cell,
         regexp_match(p_sheet COLLATE "C", format(E'(?iw)[%1$s]%2$s(?:[%1$s]|$)|^%2$s[%1$s]', delimiter, cell)) AS header
    WHERE header IS NOT NULL
    ORDER BY strpos(p_sheet, header[1]) LIMIT 1;
END;

-- Splits CSV into rows of trimmed cells, NULL where empty. A quoted cell may hold
-- delimiters, line breaks and doubled quotes, and may have spaces around it.
-- Exports write ="007" to keep a spreadsheet from dropping the zeros, and that is 007.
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
        IF v_cell ~ '^=?"(?:[^"]|"")*"$' THEN
            v_cell := pglimit.trimmed(replace(substr(left(ltrim(v_cell, '='), -1), 2), '""', '"'));
        ELSIF v_cell LIKE '"%' AND v_cell !~ format('^"[^"%s\n]*"[^%1$s\n]*$', p_delimiter) THEN
            -- A cell may begin with a quoted word, but a quote that runs on would swallow other cells.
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

-- A heading without letter case, spaces and punctuation, so that "Max. requests" and maxRequests are the same.
CREATE FUNCTION pglimit.bare_heading(p_heading text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN lower(regexp_replace(p_heading COLLATE "C", '[[:punct:]' || pglimit.blank_characters() || ']+', '', 'g'));

-- The columns that a sheet can have. A heading that matches resembles is probably meant as that column.
CREATE FUNCTION pglimit.known_columns() RETURNS TABLE (name text, resembles text)
LANGUAGE sql IMMUTABLE
BEGIN ATOMIC
    VALUES ('key',          '^(api)?keys?(id|name)?$'),
           ('workspace',    '^workspaces?(id|name|slug)?$'),
           ('plan',         '^plans?(id|name)?$'),
           ('policy',       '^(limit)?polic(y|ies)(id|name)?$'),
           ('max_requests', NULL),
           ('at_least',     '^(atleast|minimum$|floor$|raiseonly|onlyraise)'),
           ('expires_at',   'expir|until|till$|^(valid(to|thru|through)|ends?(at|on|date|time)?|deadline|ttl|duration)$'),
           ('reason',       NULL);
END;

-- Reports whether two words with the same first letter differ by one wrong, missing, extra or moved letter.
CREATE FUNCTION pglimit.is_typo(p_word text, p_of text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN left(p_word, 1) = left(p_of, 1) AND abs(length(p_word) - length(p_of)) <= 1 AND EXISTS (
    SELECT overlay(p_word PLACING '' FROM i FOR 1) FROM generate_series(1, length(p_of) + 2) AS i
    INTERSECT
    SELECT overlay(p_of PLACING '' FROM i FOR 1) FROM generate_series(1, length(p_of) + 1) AS i);

-- Returns the name of the column under each heading, or NULL for one that is left out.
-- A heading that resembles a missing column is refused: without its expires_at, for
-- example, every override would be a standing one.
CREATE FUNCTION pglimit.sheet_columns(p_headings text[]) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    v_columns text[] := ARRAY(
        SELECT k.name FROM unnest(p_headings) WITH ORDINALITY AS h (heading, n)
        LEFT JOIN pglimit.known_columns() AS k ON replace(k.name, '_', '') = pglimit.bare_heading(h.heading) ORDER BY h.n);
    v_heading text;
    v_meant   text;
BEGIN
    SELECT name INTO v_meant FROM unnest(v_columns) AS name WHERE name IS NOT NULL GROUP BY name HAVING count(*) > 1;
    IF FOUND THEN
        RAISE bad_copy_file_format USING MESSAGE = format('the column "%s" is there twice', v_meant), HINT = 'Rename or delete one of them.';
    END IF;

    -- Beside a narrower subject, "Workspace name" and "Plan name" only describe it.
    SELECT h.heading, k.name INTO v_heading, v_meant
    FROM unnest(p_headings, v_columns) AS h (heading, name), pglimit.bare_heading(h.heading) AS bare, pglimit.known_columns() AS k
    WHERE h.name IS NULL AND array_position(v_columns, k.name) IS NULL
      AND (bare ~ k.resembles OR pglimit.is_typo(bare, replace(k.name, '_', '')))
      AND NOT v_columns && CASE k.name WHEN 'workspace' THEN '{key}' WHEN 'plan' THEN '{key,workspace}' ELSE '{}'::text[] END;
    IF FOUND THEN
        RAISE bad_copy_file_format USING
            MESSAGE = format('the column "%s" is unknown, but resembles %s', left(v_heading, 80), v_meant),
            HINT    = format('Name it %s to load it. To leave it out, delete it or give it another name.', v_meant);
    ELSIF NOT v_columns && '{key,workspace,plan}' THEN
        RAISE bad_copy_file_format USING
            MESSAGE = 'the header has no column key, workspace or plan',
            HINT    = 'Give one of those names to the column that says whose limit it is.';
    END IF;

    -- A list of customers with their plans must not change the limits of whole plans.
    SELECT heading INTO v_heading FROM unnest(p_headings) AS heading
    WHERE NOT v_columns && '{key,workspace}'
      AND pglimit.bare_heading(heading) ~ '^(customer|client|account|tenant|user|team|company|org(ani[sz]ation)?)(id|name)?$';
    IF FOUND THEN
        RAISE bad_copy_file_format USING
            MESSAGE = format('the limits could be meant for each "%s", or for everyone on its plan', v_heading),
            HINT    = 'Name that column key or workspace. To change whole plans, delete it.';
    END IF;
    RETURN v_columns;
END $$;

-- Refuses a row whose cells have slipped, because a delimiter inside one of them has no quotes around it.
CREATE FUNCTION pglimit.check_alignment(p_cells text[], p_headings text[], p_columns text[], p_delimiter text) RETURNS void
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    v_next    integer := array_position(p_columns, 'max_requests') + 1;
    v_surplus text    := (array_remove(p_cells[cardinality(p_columns) + 1:], NULL))[1];
    v_pair    text    := p_cells[v_next - 1] || ',' || p_cells[v_next];
BEGIN
    IF v_surplus IS NOT NULL THEN
        RAISE bad_copy_file_format USING
            MESSAGE = format('the cell %s has no column name above it', to_json(left(v_surplus, 80))),
            HINT    = format('A cell that holds %s needs quotes around it.', to_json(p_delimiter));
    ELSIF p_delimiter = ',' AND length(p_cells[v_next]) = 3 AND v_pair ~ '^[1-9][0-9]{0,2},[0-9]{3}$' THEN
        -- Three digits after the limit are ordinary under a heading such as "Seats", or as an ID.
        IF p_headings[v_next] IS NULL OR cardinality(p_cells) > cardinality(p_columns) OR p_cells[v_next] = '000'
           OR v_pair LIKE '%00' AND p_headings[v_next] ~* 'reason|remark|note|comment' THEN
            RAISE bad_copy_file_format USING
                MESSAGE = format('%s could be one number, or a limit and the cell after it', v_pair),
                HINT    = 'Write the number with no separator, or add a word to the second cell.';
        END IF;
    END IF;
END $$;

-- The first items of a list, and the number of the rest.
CREATE FUNCTION pglimit.list_in_words(p_items text[], p_most integer) RETURNS text
LANGUAGE sql STABLE
RETURN array_to_string(p_items[:p_most], ', ')
    || CASE WHEN cardinality(p_items) > p_most THEN format(' and %s more', cardinality(p_items) - p_most) ELSE '' END;

-- Raises an error again with its row's number, which is the one that a spreadsheet shows.
CREATE FUNCTION pglimit.refuse_row(p_row integer, p_state text, p_message text, p_hint text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    RAISE USING ERRCODE = p_state, MESSAGE = concat('row ' || p_row || ': ', p_message), HINT = ltrim(p_hint || ' Nothing was loaded.');
END $$;

CREATE TYPE pglimit.sheet_record AS (
    row_number integer, key text, workspace text, plan text, policy text, max_requests text, at_least text, expires_at text, reason text);

-- Returns the rows below the header, with their cells as they were typed.
CREATE FUNCTION pglimit.sheet_records(p_sheet text, p_delimiter text) RETURNS SETOF pglimit.sheet_record
LANGUAGE plpgsql AS $$
DECLARE
    v_header   record;
    v_columns  text[];
    v_left_out text[];
    v_row      integer;
    v_cells    text[];
    v_record   pglimit.sheet_record;
    v_sum      numeric := 0;
    v_digits   numeric;
    v_skipped  text[];
    v_hint     text;
BEGIN
    SELECT * INTO v_header FROM pglimit.sheet_rows(p_sheet, p_delimiter) AS r
    WHERE cardinality(array_remove(r.cells, NULL)) > 1
      AND EXISTS (SELECT FROM unnest(r.cells) AS cell WHERE pglimit.bare_heading(cell) = 'maxrequests')
    ORDER BY r.row_number LIMIT 1;
    v_row     := v_header.row_number;
    v_columns := pglimit.sheet_columns(v_header.cells);

    FOR v_row, v_cells IN SELECT * FROM pglimit.sheet_rows(p_sheet, p_delimiter) LOOP
        -- Blank rows, the rules and fences of Markdown, and the header itself, which joined files repeat.
        CONTINUE WHEN array_to_string(v_cells, '') ~ '^([-=:_]*|```[a-z]*)$' OR v_cells = v_header.cells;

        v_record := jsonb_populate_record(NULL::pglimit.sheet_record, (
            SELECT jsonb_object_agg(name, cell) FROM unnest(v_columns, v_cells) AS c (name, cell) WHERE name IS NOT NULL));
        v_record.row_number := v_row;
        v_digits := CASE WHEN v_record.max_requests ~ '^[0-9][^[:alpha:]/:-]{0,30}$' THEN regexp_replace(v_record.max_requests, '[^0-9]', '', 'g')::numeric END;

        IF v_row < v_header.row_number THEN
            -- Sorting a whole sheet moves its header down among the data.
            IF v_digits IS NOT NULL AND coalesce(v_record.key, v_record.workspace, v_record.plan) NOT LIKE '%:' THEN
                RAISE bad_copy_file_format USING
                    MESSAGE = format('this looks like data, but the header is below it, in row %s', v_header.row_number),
                    HINT    = 'Move the header to the top, or delete this row.';
            END IF;
            v_skipped := v_skipped || format('%s (above the header)', v_row);
        ELSIF v_record.policy IS NULL AND v_digits = v_sum
              AND EXISTS (SELECT FROM unnest(v_cells) AS cell WHERE pglimit.bare_heading(cell) IN ('total', 'totals', 'grandtotal', 'sum')) THEN
            v_skipped := v_skipped || format('%s (a total)', v_row);
        ELSIF num_nonnulls(v_record.key, v_record.workspace, v_record.plan, v_record.max_requests) = 0 THEN
            v_skipped := v_skipped || format('%s (no subject and no limit)', v_row);
        ELSE
            PERFORM pglimit.check_alignment(v_cells, v_header.cells, v_columns, p_delimiter);
            v_sum := v_sum + coalesce(v_digits, 0);
            v_left_out := ARRAY(
                SELECT CASE WHEN c.name IS NULL AND coalesce(c.heading, c.cell) IS NOT NULL
                            THEN coalesce(to_json(left(c.heading, 80))::text, 'number ' || c.n) ELSE c.before END
                FROM unnest(v_columns, v_header.cells, v_cells, v_left_out) WITH ORDINALITY AS c (name, heading, cell, before, n));
            RETURN NEXT v_record;
        END IF;
    END LOOP;

    IF array_remove(v_left_out, NULL) <> '{}' THEN
        RAISE NOTICE 'these columns are left out: %', pglimit.list_in_words(array_remove(v_left_out, NULL), 50);
    END IF;
    IF v_skipped IS NOT NULL THEN
        RAISE NOTICE 'these rows are left out: %', pglimit.list_in_words(v_skipped, 20);
    END IF;
EXCEPTION WHEN data_exception THEN
    GET STACKED DIAGNOSTICS v_hint = PG_EXCEPTION_HINT;
    PERFORM pglimit.refuse_row(v_row, SQLSTATE, SQLERRM, v_hint);
END $$;
