package idempotency

import (
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pglimit/pglimit/internal/pgutil"
)

// resetInterval keeps a server that stays read-only from being flooded with logins.
const resetInterval = 2 * time.Second

// resetPool replaces the pool's connections, because one has proved read-only.
// After a switchover they stay with the old primary until they expire, while new
// ones reach the new primary. Connections in use finish their work first.
func (k *Keys) resetPool() {
	k.resetMu.Lock()
	defer k.resetMu.Unlock()
	if time.Since(k.lastReset) >= resetInterval {
		k.lastReset = time.Now()
		k.pool.Reset()
	}
}

// refusedAsReadOnly is for the errors of this package's own statements. A standby
// refuses a serializable transaction as an unsupported feature, before any write.
func refusedAsReadOnly(err error) bool {
	code := pgutil.Code(err)
	return code == pgerrcode.ReadOnlySQLTransaction || code == pgerrcode.FeatureNotSupported
}

// failedWhileReadOnly is for a handler's statements, whose errors this package does not see.
func failedWhileReadOnly(conn *pgconn.PgConn) bool {
	return conn.TxStatus() == txFailed &&
		(conn.ParameterStatus("in_hot_standby") == "on" || conn.ParameterStatus("default_transaction_read_only") == "on")
}
