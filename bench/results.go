package main

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
)

// results holds every round of a run, and all that the tables and the chart need.
type results struct {
	Setup  setup   `json:"setup"`
	Tables []table `json:"tables"`
}

type setup struct {
	Date        string `json:"date"`
	CPU         string `json:"cpu"`
	Cores       int    `json:"cores"`
	Go          string `json:"go"`
	PostgreSQL  string `json:"postgresql"`
	Redis       string `json:"redis"`
	Rounds      int    `json:"rounds"`
	Duration    string `json:"duration"`
	Warmup      string `json:"warmup"`
	UpsertConns int    `json:"upsert_conns"`
	RedisConns  int    `json:"redis_conns"`
}

type table struct {
	Scenario string `json:"scenario"`
	Title    string `json:"title"`
	Note     string `json:"note"`
	layout
	Rows []row `json:"rows"`
}

// A layout says which figures a table shows.
type layout struct {
	Metrics []metric `json:"metrics"` // the first is shown with its spread
	Ratios  []ratio  `json:"ratios,omitempty"`
	Wide    bool     `json:"wide,omitempty"` // each series has a column, rather than a line
}

type row struct {
	Name   string   `json:"name"`
	Series []series `json:"series"`
}

type series struct {
	Name   string   `json:"name"`
	Rounds []sample `json:"rounds"`
}

// A ratio divides a series's median by the highest median among Against.
type ratio struct {
	Heading string   `json:"heading"`
	Metric  metric   `json:"metric"`
	Against []string `json:"against"`
}

// A spread sums up one metric over the rounds.
type spread struct{ low, median, high float64 }

func (s series) spread(m metric) spread {
	n := len(s.Rounds)
	values := make([]float64, n)
	for i, round := range s.Rounds {
		values[i] = round[m]
	}
	slices.Sort(values)
	return spread{values[0], (values[(n-1)/2] + values[n/2]) / 2, values[n-1]}
}

// ratio gives no figure for one of the series in the divisor, or if one of those did not run.
func (r row) ratio(of series, q ratio) (float64, bool) {
	var best float64
	for _, name := range q.Against {
		i := slices.IndexFunc(r.Series, func(s series) bool { return s.Name == name })
		if i < 0 || name == of.Name {
			return 0, false
		}
		best = max(best, r.Series[i].spread(q.Metric).median)
	}
	return of.spread(q.Metric).median / best, best > 0
}

func (r results) save(path string) error {
	data, err := json.MarshalIndent(r, "", " ")
	if err != nil {
		return err
	}
	return writeFile(path, string(data)+"\n")
}

func loadResults(path string) (r results, err error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return r, err
	}
	if err := json.Unmarshal(data, &r); err != nil {
		return r, fmt.Errorf("read %s: %w", path, err)
	}
	if len(r.Tables) == 0 {
		return r, fmt.Errorf("%s holds no results", path)
	}
	return r, nil
}

func writeFile(path, content string) error {
	return os.WriteFile(path, []byte(content), 0o644) //nolint:gosec // Results are for publishing.
}
