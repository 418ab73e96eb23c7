package main

import (
	"fmt"
	"math/rand/v2"
)

const (
	usualKeys = 10_000
	maxKeys   = 100_000_000
	drawCount = 1 << 20

	// Key number i belongs to workspace number i % workspaces.
	workspaces = 1000

	keyBytes     = len("key_00000000")
	subjectBytes = keyBytes + len("ws_00000000")

	// These spell the key and the workspace of key number i, as subjectOf does.
	keySQL       = `'key_' || lpad(i::text, 8, '0')`
	workspaceSQL = `'ws_' || lpad((i % 1000)::text, 8, '0')`
)

// A subject is who makes a request.
type subject struct{ key, workspace string }

func subjectOf(i int) subject {
	return subject{fmt.Sprintf("key_%08d", i), fmt.Sprintf("ws_%08d", i%workspaces)}
}

// A keyspace is the keys that a load uses, evenly unless zipf gives an exponent.
type keyspace struct {
	size int
	zipf float64
}

var (
	evenKeys = keyspace{size: usualKeys}
	hotKeys  = keyspace{size: usualKeys, zipf: 1.1}
	oneKey   = keyspace{size: 1}
)

// draws holds subjects end to end, so that taking the next one costs no allocation
// or cache miss, and gives the garbage collector nothing to scan.
type draws string

func (d draws) at(n int) subject {
	s := string(d[n%drawCount*subjectBytes:])
	return subject{s[:keyBytes], s[keyBytes:subjectBytes]}
}

// draw gives the same subjects every time, so every contender meets the same ones.
func (k keyspace) draw() draws {
	random := seeded()
	next := func() int { return random.IntN(k.size) }
	if k.zipf > 0 {
		zipf := rand.NewZipf(random, k.zipf, 1, uint64(k.size-1)) //nolint:gosec // The size is positive.
		next = func() int { return int(zipf.Uint64()) }           //nolint:gosec // It is below the size.
	}
	subjects := make([]subject, k.size)
	for i := range subjects {
		subjects[i] = subjectOf(i)
	}
	all := make([]byte, 0, drawCount*subjectBytes)
	for range drawCount {
		s := subjects[next()]
		all = append(append(all, s.key...), s.workspace...)
	}
	return draws(all)
}

func seeded() *rand.Rand {
	return rand.New(rand.NewPCG(1, 2)) //nolint:gosec // Runs are meant to repeat.
}
