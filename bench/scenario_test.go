package bench

import (
	"cmp"
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/retry/retry/internal/sim"
)

var (
	onlyFlag  = flag.String("only", "", "the scenarios to report, separated by commas (default all)")
	seedFlag  = flag.Uint64("seed", 1, "the seed of each family's first case, and of TestMiddleware")
	drawsFlag = flag.Int("draws", 0, "how many cases to draw from each family (default its full number)")
	kindFlag  = flag.String("kind", "", `report only the cases of this kind, such as "bucket" or "by method"`)
)

var (
	peerLibraries      = []library{retryablehttpLibrary, failsafeLibrary, awsLibrary}
	simulatedLibraries = append([]library{ourLibrary}, peerLibraries...)
)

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
func TestEveryPeerMakesFiveAttempts(t *testing.T) {
	p := sim.Standard
	p.Jobs = 1
	for _, l := range peerLibraries {
		if sent := len(sim.Named("outage", p).Run(t, l.wrap).Sent); sent != peerAttempts {
			t.Errorf("%s made %d attempts, want %d", l.name, sent, peerAttempts)
		}
	}
}

// TestReportScenarios prints a column for each library. To report one, name it:
// -run ReportScenarios/^retry$.
func TestReportScenarios(t *testing.T) {
	needReportFlag(t)
	scenarios := chosenScenarios(t)
	head, rows := []string{"Scenario"}, make([][]string, len(scenarios))
	for _, l := range simulatedLibraries {
		t.Run(l.name, func(t *testing.T) {
			head = append(head, l.name)
			for i, s := range scenarios {
				rows[i] = append(rows[i], s.Median(t, l.wrap).String())
			}
		})
	}
	fmt.Println("Jobs lost / extra attempts / time over the ideal.")
	printHead(head...)
	for i, s := range scenarios {
		printRow(append([]string{s.Name}, rows[i]...)...)
	}
}

// TestReportFamilies scores each library on the same random cases. Bystanders are compared
// with how they fare under DisablePacing, so a peer's longer backoff can count as harm.
// To report one family or library, name it: -run ReportFamilies/streets/^retry$.
func TestReportFamilies(t *testing.T) {
	needReportFlag(t)
	for _, family := range sim.Families {
		t.Run(family.Name, func(t *testing.T) {
			cases := family.Cases(*seedFlag, cmp.Or(*drawsFlag, family.Draws), *kindFlag)
			if len(cases) == 0 {
				t.Skip("no case matches -draws and -kind")
			}
			var rows [][]string
			for _, l := range append([]library{ourLibrary, unpacedLibrary}, peerLibraries...) {
				t.Run(l.name, func(t *testing.T) {
					var scores []sim.Score
					for _, c := range cases {
						scores = append(scores, c.Play(t, l.wrap, unpacedLibrary.wrap))
					}
					rows = append(rows, append([]string{l.name}, sim.Summarize(scores).Row()...))
				})
			}
			printHead(append([]string{fmt.Sprintf("%s, from seed %d", family.Name, *seedFlag)}, sim.Columns...)...)
			for _, row := range rows {
				printRow(row...)
			}
		})
	}
}
