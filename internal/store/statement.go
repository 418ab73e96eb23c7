package store

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"
)

// A statement calls one entry point. It passes arguments and selects columns by name, so
// that a later schema can add both. All values travel in binary, which no session setting affects.
type statement struct {
	function string
	args     []arg
	row      func() // called after each row is scanned into the columns

	background bool // no request waits for its result
	durable    bool // it waits for the disk, as the server's synchronous_commit has it

	sql     string
	oids    []uint32
	first   []any // where the first row's columns go
	later   []any // the same, without those that every row repeats
	encoded [][]byte
	buffers [][]byte
	rows    int  // that the last run returned
	sent    bool // the last run got as far as executing it
}

// An arg points at a value, which is read each time that the statement runs.
type arg struct {
	name  string
	oid   uint32
	value any
}

// A column points at where pgx scans it to.
type column struct {
	name string
	into any
}

// newStatement takes the columns that are the same in every row apart from the others.
func newStatement(function string, args []arg, repeated, columns []column, row func()) *statement {
	s := &statement{function: function, args: args, row: row, encoded: make([][]byte, len(args)), buffers: make([][]byte, len(args))}
	var names, params []string
	for _, c := range repeated {
		names, s.first, s.later = append(names, c.name), append(s.first, c.into), append(s.later, nil)
	}
	for _, c := range columns {
		names, s.first, s.later = append(names, c.name), append(s.first, c.into), append(s.later, c.into)
	}
	for i, a := range args {
		params, s.oids = append(params, fmt.Sprintf("p_%s => $%d", a.name, i+1)), append(s.oids, a.oid)
		s.buffers[i] = []byte{} // pgx takes a nil result for NULL.
	}
	s.sql = fmt.Sprintf("SELECT %s FROM pglimit.%s(%s)", strings.Join(names, ", "), function, strings.Join(params, ", "))
	return s
}

var binary = []int16{pgtype.BinaryFormatCode}

// readCommitted ends with its transaction, so it is safe behind a pooler.
const readCommitted = "SET transaction_isolation = 'read committed'"

// A durable statement commits first, which frees its counters, and only then waits: see flush_v2.
const beginDurable = "BEGIN ISOLATION LEVEL READ COMMITTED"

var endDurable = []string{"COMMIT", "SELECT FROM pglimit.flush_v2()"}

// run sends the statement as a transaction of its own, in one round trip.
func (s *statement) run(ctx context.Context, c *conn, prepare, setIsolation bool) (err error) {
	s.rows, s.sent = 0, false
	for i, a := range s.args {
		if s.encoded[i], err = c.TypeMap().Encode(a.oid, pgtype.BinaryFormatCode, a.value, s.buffers[i][:0]); err != nil {
			return fmt.Errorf("encode %s of %s: %w", a.name, s.function, err)
		}
		if s.encoded[i] != nil {
			s.buffers[i] = s.encoded[i]
		}
	}
	prepared := c.prepared[s.function]
	if prepare && prepared == nil {
		if prepared, err = c.PgConn().Prepare(ctx, "pglimit_"+s.function, s.sql, s.oids); err != nil {
			return err
		}
		c.prepared[s.function] = prepared
	}

	s.sent = true
	switch {
	case s.durable:
		return s.runBetween(ctx, c, prepared, beginDurable, endDurable...)
	case setIsolation:
		return s.runBetween(ctx, c, prepared, readCommitted)
	case prepared != nil:
		return s.read(c, c.PgConn().ExecStatement(ctx, prepared, s.encoded, binary, binary))
	}
	return s.read(c, c.PgConn().ExecParams(ctx, s.sql, s.encoded, s.oids, binary, binary))
}

func (s *statement) runBetween(ctx context.Context, c *conn, prepared *pgconn.StatementDescription, before string, after ...string) error {
	var batch pgconn.Batch
	batch.ExecParams(before, nil, nil, nil, nil)
	if prepared != nil {
		batch.ExecPrepared(prepared.Name, s.encoded, binary, binary)
	} else {
		batch.ExecParams(s.sql, s.encoded, s.oids, binary, binary)
	}
	for _, sql := range after {
		batch.ExecParams(sql, nil, nil, nil, nil)
	}

	results := c.PgConn().ExecBatch(ctx, &batch)
	var err error
	for n := 0; err == nil && results.NextResult(); n++ {
		if n == 1 {
			err = s.read(c, results.ResultReader())
		} else {
			_, err = results.ResultReader().Close()
		}
	}
	err = cmp.Or(results.Close(), err)
	if !c.IsClosed() && c.PgConn().TxStatus() != 'I' && c.PgConn().Exec(ctx, "ROLLBACK").Close() != nil {
		_ = c.Close(ctx) // The pool drops it.
	}
	return err
}

func (s *statement) read(c *conn, result *pgconn.ResultReader) error {
	rows := pgx.RowsFromResultReader(c.TypeMap(), result)
	defer rows.Close()
	for into := s.first; rows.Next(); into = s.later {
		s.rows++
		if err := rows.Scan(into...); err != nil {
			return err
		}
		if s.row != nil {
			s.row()
		}
	}
	return rows.Err()
}
