package bench

import (
	"cmp"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/retry/retry/internal/sim"
)

var (
	onlyFlag  = flag.String("only", "", "the scenarios to report, separated by commas (default all)")
	seedFlag  = flag.Uint64("seed", 0, "the first draw (default a random one)")
	drawsFlag = flag.Int("draws", 200, "how many draws for each scenario")
)

var simulatedLibraries = []library{ourLibrary, retryablehttpLibrary, failsafeLibrary, awsLibrary}

// chosenScenarios returns those named by -only, with the Standard Params.
func chosenScenarios(t *testing.T) []sim.Scenario {
	t.Helper()
	all := append(sim.Required(sim.Standard), sim.Further(sim.Standard)...)
	if *onlyFlag == "" {
		return all
	}
	var chosen []sim.Scenario
	for name := range strings.SplitSeq(*onlyFlag, ",") {
		i := slices.IndexFunc(all, func(s sim.Scenario) bool { return s.Name == name })
		if i < 0 {
			t.Fatalf("-only: there is no scenario %q", name)
		}
		chosen = append(chosen, all[i])
	}
	return chosen
}

// A peer that was wired up wrongly, and never retried, would flatter us.
func TestEveryLibraryMakesFiveAttempts(t *testing.T) {
	p := sim.Standard
	p.Jobs = 1
	for _, l := range simulatedLibraries {
		if sent := len(sim.Named("outage", p).Run(t, l.wrap).Sent); sent != peerAttempts {
			t.Errorf("%s made %d attempts, want %d", l.name, sent, peerAttempts)
		}
	}
}

func TestReportScenarios(t *testing.T) {
	needReportFlag(t)
	fmt.Println("Jobs lost / extra attempts / time over the ideal. Bold meets the bar.")
	head := []string{"Scenario", "Bar"}
	for _, l := range simulatedLibraries {
		head = append(head, l.name)
	}
	printHead(head...)
	for _, s := range chosenScenarios(t) {
		row := []string{s.Name, s.Bar.String()}
		for _, l := range simulatedLibraries {
			r := s.Median(t, l.wrap)
			cell := r.String()
			if r.Meets(s.Bar) {
				cell = "**" + cell + "**"
			}
			row = append(row, cell)
		}
		printRow(row...)
	}
}

// TestReportDraws runs the scenarios at random rates, bursts, windows, round trips and
// worker counts. To see one draw again, pass its number as -seed, with -draws 1.
func TestReportDraws(t *testing.T) {
	needReportFlag(t)
	if *drawsFlag < 1 {
		t.Fatal("-draws must be positive")
	}
	first := cmp.Or(*seedFlag, 1+rand.Uint64N(1e9))
	fmt.Printf("%d draws from seed %d. Jobs lost / extra attempts / time over the ideal.\n", *drawsFlag, first)
	fmt.Println("The worst draw is the one that lost most, and then the one that took longest.")
	printHead("Scenario", "Lose nothing", "Meet the bar", "Median", "Worst of each", "Worst draw")
	for _, s := range chosenScenarios(t) {
		var lost, extra, took []float64
		var lossless, met int
		var worst sim.Result
		var worstSeed uint64
		for i := range uint64(*drawsFlag) {
			p := sim.Draw(first + i)
			r := sim.Named(s.Name, p).Run(t, ourLibrary.wrap)
			lost, extra, took = append(lost, r.Lost), append(extra, r.Extra), append(took, r.Time)
			if r.Lost == 0 {
				lossless++
			}
			if r.Meets(s.Bar) {
				met++
			}
			if cmp.Or(cmp.Compare(r.Lost, worst.Lost), cmp.Compare(r.Time, worst.Time)) > 0 {
				worst, worstSeed = r, first+i
			}
		}
		share := func(n int) string { return fmt.Sprintf("%.1f%%", 100*float64(n)/float64(*drawsFlag)) }
		printRow(s.Name, share(lossless), share(met),
			sim.Result{Lost: medianOf(lost), Extra: medianOf(extra), Time: medianOf(took)}.String(),
			sim.Result{Lost: slices.Max(lost), Extra: slices.Max(extra), Time: slices.Max(took)}.String(),
			fmt.Sprintf("%v at seed %d: %v", worst, worstSeed, sim.Draw(worstSeed)))
	}
}
