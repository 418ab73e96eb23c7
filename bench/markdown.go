package main

import (
	"fmt"
	"slices"
	"strings"
)

func (r results) markdown() string {
	var out strings.Builder
	out.WriteString(r.Setup.markdown())
	for _, t := range r.Tables {
		out.WriteString(t.markdown())
	}
	return out.String()
}

func (s setup) machine() string {
	return fmt.Sprintf("%d cores of %s, shared by all processes. PostgreSQL %s, Redis %s, %s.", s.Cores, s.CPU, s.PostgreSQL, s.Redis, s.Go)
}

func (s setup) markdown() string {
	return fmt.Sprintf(`- **Machine**, on %s: %s PostgreSQL has its default settings, and Redis saves nothing to disk.
- **Figures** are medians of %d interleaved rounds of %s, each after a warm-up of %s. The lowest and the highest round are in brackets.
- **Callers** each wait for an answer before they ask again. Each has a connection, up to %d for the upsert (4 on one key) and %d for Redis (no cap at a long round trip).
- **Keys** belong to 1,000 workspaces, and every request names its workspace. Zipf loads are over 10,000 keys. Every key already has its counter, and rolling counters have all 60 slots in use.
- **Overrides** exist under each policy for 500 keys and 100 workspaces, and a fifth of them are temporary. The peers have none to look up.
`, s.Date, s.machine(), s.Rounds, s.Duration, s.Warmup, s.UpsertConns, s.RedisConns)
}

func (t table) markdown() string {
	text := fmt.Sprintf("\n## %s\n\nScenario `%s`. %s\n", t.Title, t.Scenario, t.Note)
	if !t.Wide {
		return text + t.lineForEachSeries()
	}
	text += t.columnForEachSeries(t.Ratios, func(s series) string { return s.withSpread(t.Metrics[0]) })
	if slices.Contains(t.Metrics, p99) {
		text += "\nTheir p50 and p99:\n" + t.columnForEachSeries(nil, func(s series) string { return s.median(p50) + ", " + s.median(p99) })
	}
	return text
}

func (t table) lineForEachSeries() string {
	headings := []string{"Load", "Measured"}
	for _, m := range t.Metrics {
		headings = append(headings, m.heading())
	}
	var lines [][]string
	for _, r := range t.Rows {
		load := r.Name
		for _, s := range r.Series {
			cells := []string{load, s.Name, s.withSpread(t.Metrics[0])}
			for _, m := range t.Metrics[1:] {
				cells = append(cells, s.median(m))
			}
			lines, load = append(lines, append(cells, r.ratioCells(s, t.Ratios)...)), ""
		}
	}
	return grid(2, append(headings, ratioHeadings(t.Ratios)...), lines)
}

// columnForEachSeries gives the ratios of each row's first series.
func (t table) columnForEachSeries(ratios []ratio, cell func(series) string) string {
	var names []string
	for _, r := range t.Rows {
		for _, s := range r.Series {
			if !slices.Contains(names, s.Name) {
				names = append(names, s.Name)
			}
		}
	}
	var lines [][]string
	for _, r := range t.Rows {
		cells := make([]string, len(names))
		for _, s := range r.Series {
			cells[slices.Index(names, s.Name)] = cell(s)
		}
		lines = append(lines, slices.Concat([]string{r.Name}, r.ratioCells(r.Series[0], ratios), cells))
	}
	return grid(1, slices.Concat([]string{"Load"}, ratioHeadings(ratios), names), lines)
}

func (s series) median(m metric) string { return m.format(s.spread(m).median) }

func (s series) withSpread(m metric) string {
	v := s.spread(m)
	return fmt.Sprintf("%s (%s–%s)", m.format(v.median), m.format(v.low), m.format(v.high))
}

func ratioHeadings(ratios []ratio) (headings []string) {
	for _, q := range ratios {
		headings = append(headings, q.Heading)
	}
	return headings
}

func (r row) ratioCells(of series, ratios []ratio) []string {
	cells := make([]string, len(ratios))
	for i, q := range ratios {
		if v, ok := r.ratio(of, q); ok {
			cells[i] = figure(v)
		}
	}
	return cells
}

// grid writes a table whose first columns hold names, and the others figures.
func grid(names int, headings []string, lines [][]string) string {
	line := func(cells []string) string { return "| " + strings.Join(cells, " | ") + " |\n" }
	var out strings.Builder
	out.WriteString("\n" + line(headings) + strings.Repeat("|---", names) + strings.Repeat("|--:", len(headings)-names) + "|\n")
	for _, cells := range lines {
		out.WriteString(line(cells))
	}
	return out.String()
}
