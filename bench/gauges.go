package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/jackc/pgx/v5"
)

func (db *database) gauge(m metric, sql string) gauge {
	return gauge{m, func(ctx context.Context) (total float64, err error) {
		err = db.pool.QueryRow(ctx, sql).Scan(&total)
		return total, err
	}}
}

func (db *database) walGauge() gauge {
	return db.gauge(walRate, "SELECT (pg_current_wal_insert_lsn() - '0/0')::float8")
}

// commitGauge counts transaction IDs, which unlike the statistics views never lag.
func (db *database) commitGauge() gauge {
	return db.gauge(commits, "SELECT pg_snapshot_xmax(pg_current_snapshot())::text::float8")
}

// cpuGauge adds up the server's processes, background ones included, but not
// those that serve the harness. It reads the scheduler's nanoseconds, because the
// usual ticks of 10 ms are too coarse for a light load.
func (db *database) cpuGauge() gauge {
	spent := map[int]float64{} // keeps the time of processes that have ended
	return gauge{dbCPU, func(ctx context.Context) (total float64, err error) {
		rows, _ := db.pool.Query(ctx, "SELECT pid FROM pg_stat_activity WHERE application_name <> $1", harnessName)
		pids, err := pgx.CollectRows(rows, pgx.RowTo[int])
		if err != nil {
			return 0, err
		}
		for _, pid := range pids {
			if stat, err := fs.ReadFile(os.DirFS("/proc"), fmt.Sprintf("%d/schedstat", pid)); err == nil {
				var nanoseconds float64
				if _, err := fmt.Sscan(string(stat), &nanoseconds); err != nil {
					return 0, err
				}
				spent[pid] = nanoseconds / 1e9
			} else if !errors.Is(err, fs.ErrNotExist) {
				return 0, err
			}
		}
		for _, seconds := range spent {
			total += seconds
		}
		if total == 0 {
			return 0, errors.New("this system has no /proc/PID/schedstat, which Linux has")
		}
		return total, nil
	}}
}
