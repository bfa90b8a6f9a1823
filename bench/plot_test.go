package bench

import (
	"bytes"
	"fmt"
	"image/color"
	"os"
	"testing"
	"time"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgsvg"

	"github.com/retry/retry/internal/sim"
)

// TestReportPlot writes docs/pacing.svg: two libraries under a limit that drops and returns.
func TestReportPlot(t *testing.T) {
	needReportFlag(t)
	plot.DefaultFont = font.Font{Typeface: "Liberation", Variant: "Sans"}
	var panels [][]*plot.Plot
	var right, top float64
	for _, l := range []library{ourLibrary, retryablehttpLibrary} {
		p := plotRun(t, l.name, sim.Named("shifting", sim.Standard).Run(t, l.wrap))
		panels, right, top = append(panels, []*plot.Plot{p}), max(right, p.X.Max), max(top, p.Y.Max)
	}
	svg := vgsvg.New(8*vg.Inch, 5*vg.Inch)
	canvas := draw.New(svg)
	canvas.SetColor(color.White) // or a dark page shows through
	canvas.Fill(canvas.Path())
	for _, row := range panels {
		row[0].X.Max, row[0].Y.Max = right, top
	}
	tiles := plot.Align(panels, draw.Tiles{Rows: len(panels), Cols: 1, PadY: 12, PadTop: 6, PadBottom: 6, PadLeft: 6, PadRight: 12}, canvas)
	for i, row := range panels {
		row[0].Draw(tiles[i][0])
	}
	var file bytes.Buffer
	if _, err := svg.WriteTo(&file); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile("../docs/pacing.svg", file.Bytes(), 0o644); err != nil {
		t.Fatal(err)
	}
}

func plotRun(t *testing.T, name string, r sim.Result) *plot.Plot {
	t.Helper()
	p := plot.New()
	p.Title.Text = fmt.Sprintf("%s: %d requests refused, %.0f jobs lost", name, len(r.Refused), r.Lost*float64(sim.Standard.Jobs))
	p.X.Label.Text = "seconds (the limit is 50 a second, but 10 from 40 s to 80 s)"
	p.Y.Label.Text = "requests a second"
	p.Legend.Top = true
	for _, series := range []struct {
		name  string
		times []time.Duration
		color color.Color
	}{
		{"sent", r.Sent, color.RGBA{G: 0x72, B: 0xb2, A: 0xff}},
		{"refused", r.Refused, color.RGBA{R: 0xd5, G: 0x5e, A: 0xff}},
	} {
		line, err := plotter.NewLine(countBySecond(series.times, r.Sent[len(r.Sent)-1]))
		if err != nil {
			t.Fatal(err)
		}
		line.Color = series.color
		p.Add(line)
		p.Legend.Add(series.name, line)
	}
	return p
}

func countBySecond(times []time.Duration, end time.Duration) plotter.XYs {
	counts := make(plotter.XYs, end/time.Second+1)
	for i := range counts {
		counts[i].X = float64(i)
	}
	for _, at := range times {
		counts[at/time.Second].Y++
	}
	return counts
}
