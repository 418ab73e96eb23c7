package main

import (
	"errors"
	"fmt"
	"html"
	"slices"
	"strings"
)

// The chart's measures, in pixels.
const (
	chartWidth  = 820
	chartMargin = 24
	chartHeader = 92
	chartFooter = 22
	barsLeft    = 220
	barsWidth   = 500
	barPitch    = 19
	panelHeader = 26
	panelGap    = 16
)

// Blue, grey and orange stay apart for colour-blind readers, and each bar is named.
var barStyles = map[string]struct{ label, colour string }{
	library:   {"pglimit, exact", "#1f5fa8"},
	upsert:    {"One upsert a request", "#9aa3ad"},
	ulule:     {"Redis: ulule/limiter", "#eeb27e"},
	redisRate: {"Redis: redis_rate", "#eeb27e"},
	pipelined: {"Redis: ulule, AutoPipeline", "#d9772b"},
}

// drawChart draws the main comparison, one panel for each load.
func drawChart(res results) (string, error) {
	i := slices.IndexFunc(res.Tables, func(t table) bool { return t.Scenario == mainScenario.name })
	if i < 0 {
		return "", errors.New("the chart needs the results of the scenario main")
	}
	var panels strings.Builder
	y := chartHeader
	for _, r := range res.Tables[i].Rows {
		fmt.Fprintf(&panels, "<g transform=\"translate(0 %d)\">\n%s</g>\n", y, drawPanel(r))
		y += panelHeader + barPitch*len(r.Series) + panelGap
	}
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" width="%[1]d" height="%[2]d" viewBox="0 0 %[1]d %[2]d" role="img" font-family="system-ui, Helvetica, Arial, sans-serif" font-size="12.5" fill="#1f2328">
<title>Admitted decisions a second, for pglimit and its peers</title>
<rect width="100%%" height="100%%" fill="#fff"/>
<text x="%[3]d" y="36" font-size="19" font-weight="600">Admitted decisions a second</text>
<text x="%[3]d" y="57" fill="#59636e">Longer is better, and the fastest is in bold. Each load has its own scale, from zero.</text>
<text x="%[3]d" y="74" fill="#59636e">Bars are medians of %[4]d rounds; lines run from the lowest round to the highest.</text>
%[5]s<text x="%[3]d" y="%[6]d" font-size="11" fill="#59636e">%[7]s</text>
</svg>
`, chartWidth, y+chartFooter, chartMargin, res.Setup.Rounds, &panels, y+4, html.EscapeString(res.Setup.machine())), nil
}

func drawPanel(r row) string {
	var best, scale float64
	spreads := make([]spread, len(r.Series))
	for i, s := range r.Series {
		spreads[i] = s.spread(rate)
		best, scale = max(best, spreads[i].median), max(scale, spreads[i].high)
	}
	x := func(v float64) float64 { return barsLeft + barsWidth*v/scale }

	var out strings.Builder
	fmt.Fprintf(&out, `<path d="M%d 0H%d" stroke="#d8dee4"/><text x="%[1]d" y="19" font-size="14" font-weight="600">%[3]s</text>`+"\n",
		chartMargin, chartWidth-chartMargin, html.EscapeString(r.Name))
	for i, s := range spreads {
		style, weight := barStyles[r.Series[i].Name], 400
		if s.median == best {
			weight = 700
		}
		fmt.Fprintf(&out, `<g transform="translate(0 %d)" font-weight="%d">`, panelHeader+barPitch*i, weight)
		fmt.Fprintf(&out, `<text x="%d" y="13" text-anchor="end">%s</text>`, barsLeft-10, style.label)
		fmt.Fprintf(&out, `<rect x="%d" y="2" width="%.1f" height="14" fill="%s"/>`, barsLeft, max(1, x(s.median)-barsLeft), style.colour)
		fmt.Fprintf(&out, `<path d="M%.1f 9H%.1f" stroke="#1f2328" stroke-width="1.2"/>`, x(s.low), x(s.high))
		fmt.Fprintf(&out, `<text x="%.1f" y="13">%s</text></g>`+"\n", x(s.high)+7, figure(s.median))
	}
	return out.String()
}
