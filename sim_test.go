package retry_test

import (
	"cmp"
	"flag"
	"fmt"
	"net/http"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"text/tabwriter"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/sim"
)

// These tests hold the default settings to their required figures, on a quick set of
// cases. None is parallel, because the jitter has one seed for the whole process. With -v
// they print their figures and each bad case. For a full run, and for one case again:
//
//	go test -v -run SimulatedFamilies -sim.full -sim.seed 1000
//	go test -v -run SimulatedFamilies/worlds -sim.seed 1042 -sim.draws 1
var (
	simSeed  = flag.Uint64("sim.seed", 1, "the seed of the scenarios, and of each family's first case")
	simFull  = flag.Bool("sim.full", false, "draw each family's full number of cases")
	simDraws = flag.Int("sim.draws", 0, "how many cases to draw from each family (default a quick set)")
	simKind  = flag.String("sim.kind", "", `play only the cases of this kind, such as "bucket" or "by method"`)
)

// quickDraws are multiples of the number of kinds that each family takes in turn.
var quickDraws = map[string]int{"worlds": 108, "streets": 63, "slow-answers": 20, "long-polls": 12, "falling-limit": 12, "models": 8}

func simDefault(server http.RoundTripper) http.RoundTripper {
	return &retry.Transport{Transport: server}
}

func simUnpaced(server http.RoundTripper) http.RoundTripper {
	return &retry.Transport{Transport: server, DisablePacing: true}
}

func TestSimulatedScenarios(t *testing.T) {
	p := sim.Standard
	p.Seed = *simSeed
	for _, s := range append(sim.Required(p), sim.Further(p)...) {
		t.Run(s.Name, func(t *testing.T) {
			t.Cleanup(sim.Repeatable(p.Seed))
			got := s.Run(t, simDefault)
			t.Logf("lost / extra attempts / time: %v", got)
			if !got.Meets(s.Bar) {
				t.Errorf("want at most %v", s.Bar)
			}
		})
	}
}

func TestSimulatedFamilies(t *testing.T) {
	played := 0
	for _, family := range sim.Families {
		t.Run(family.Name, func(t *testing.T) {
			draws := quickDraws[family.Name]
			switch {
			case *simFull:
				draws = family.Draws
			case builtWithRace():
				// The detector is slow. A few cases still show loss and harm, but they say
				// little about a share that is required to be near a half.
				draws, family.MinGood = draws/4, 0
			}
			var scores []sim.Score
			for _, c := range family.Cases(*simSeed, cmp.Or(*simDraws, draws), *simKind) {
				score := c.Play(t, simDefault, simUnpaced)
				scores = append(scores, score)
				if !score.Good() || score.Harmed() {
					fmt.Fprintln(t.Output(), score)
				}
			}
			played += len(scores)
			printScores(t, scores)
			for _, shortfall := range family.Shortfalls(sim.Summarize(scores)) {
				t.Error(shortfall)
			}
		})
	}
	if played == 0 {
		t.Error("no case was played: check -run, -sim.draws and -sim.kind")
	}
}

// printScores logs a table with a row for each kind of case, and one for all.
func printScores(t *testing.T, scores []sim.Score) {
	table := tabwriter.NewWriter(t.Output(), 0, 0, 2, ' ', 0)
	defer table.Flush()
	row := func(name string, cells []string) { fmt.Fprintf(table, "%s\t%s\n", name, strings.Join(cells, "\t")) }
	row("Kind", sim.Columns)
	for kind, summary := range sim.ByKind(scores) {
		row(kind, summary.Row())
	}
	row("all", sim.Summarize(scores).Row())
}

func builtWithRace() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}
