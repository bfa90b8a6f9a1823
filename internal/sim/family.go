package sim

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"
)

// A Family is a way to draw cases, and the shares of them that must go well with the
// default settings.
type Family struct {
	Name  string
	Draws int // in a full run

	// These are shares, as in Summary. If MaxSharedLosing is set, it is of the cases with
	// several clients, which can starve one another, and MaxLosing is of the rest.
	MaxLosing, MaxSharedLosing, MinGood, MinUnharmed float64

	draw func(seed uint64) Case
}

// Families are all that there are.
var Families = []Family{
	{Name: "worlds", Draws: 270, MaxLosing: 0.01, MinGood: 0.6, draw: drawWorldCase},
	{Name: "streets", Draws: 210, MinUnharmed: 0.95, draw: drawStreetCase},
	{Name: "slow-answers", Draws: 100, MaxLosing: 0.01, MinUnharmed: 0.95, draw: drawSlowAnswers},
	{Name: "long-polls", Draws: 100, MaxLosing: 0.01, MinUnharmed: 0.95, draw: drawLongPolls},
	{Name: "falling-limit", Draws: 100, MaxLosing: 0.01, MaxSharedLosing: 0.25, draw: drawFallingLimit},
	// A client that does not read bodies cannot tell the models apart, so harm is only reported.
	{Name: "models", Draws: 100, draw: drawModels},
}

// A Case is one draw from a Family.
type Case struct {
	Seed  uint64
	Kinds []string // the groups that it belongs to, such as "bucket" and "says 429"

	about    string
	newTrial func() *trial
	told     time.Duration // that a client which was told the limit takes over the batch, if there is one
	shared   bool          // several clients draw on one limit
	forgiven int           // how many jobs may be lost to bad luck
}

func (c Case) String() string { return fmt.Sprintf("seed %d: %s", c.Seed, c.about) }

// Cases returns the cases of n seeds, from first on. If kind is set, it keeps only that kind.
func (f Family) Cases(first uint64, n int, kind string) (cases []Case) {
	for i := range n {
		seed := first + uint64(i)
		c := f.draw(seed)
		c.Seed = seed
		if kind == "" || slices.Contains(c.Kinds, kind) {
			cases = append(cases, c)
		}
	}
	return cases
}

// A Score is how one case went.
type Score struct {
	Case

	// Lost is the share that did not end in a 200, of the jobs that had to.
	// HasWork is false if none had to.
	Lost    float64
	HasWork bool

	// Refused is the limit's refusals beyond one for each worker, as a share of the jobs.
	// Time is the batch's, over that of a client which was told the limit. Both are zero
	// if there is no batch.
	Refused, Time float64

	// Bystanders is how they fared, and Unpaced how they did with no pacing.
	// Both are nil if there are none.
	Bystanders, Unpaced *Fare
}

// A Fare is how a case's bystanders did.
type Fare struct {
	Lost     float64 // a share
	P50, P99 time.Duration
}

// Good reports whether the batch lost nothing, took little more than it had to, and was
// seldom refused.
func (s Score) Good() bool { return s.Lost == 0 && s.Refused <= 0.05 && s.Time <= 1.15 }

// Harmed reports whether the bystanders did clearly worse than with no pacing.
func (s Score) Harmed() bool {
	got, base := s.Bystanders, s.Unpaced
	return got != nil && (got.Lost > base.Lost+0.01 || got.P50 > 2*base.P50 || got.P99 > 2*base.P99+time.Second)
}

func (s Score) String() string {
	var b strings.Builder
	if s.HasWork {
		fmt.Fprintf(&b, "lost %5.2f%% ", 100*s.Lost)
	}
	if s.Time > 0 {
		fmt.Fprintf(&b, "refused %5.1f%% time %5.2f ", 100*s.Refused, s.Time)
	}
	if got, base := s.Bystanders, s.Unpaced; got != nil {
		const ms = time.Millisecond
		fmt.Fprintf(&b, "bystanders lost %.1f%% (unpaced %.1f%%) p50 %v (%v) p99 %v (%v) ",
			100*got.Lost, 100*base.Lost, got.P50.Round(ms), base.P50.Round(ms), got.P99.Round(ms), base.P99.Round(ms))
	}
	return b.String() + s.Case.String()
}

// Play runs the case with client and, if it has bystanders, again with unpaced to compare.
// It calls [Repeatable], so t must not be parallel.
func (c Case) Play(t *testing.T, client, unpaced Client) Score {
	tr := c.run(t, client)
	jobs := slices.Concat(tr.batch, tr.stream)
	s := Score{Case: c, Bystanders: bystanderFare(jobs)}
	if s.Bystanders != nil {
		s.Unpaced = bystanderFare(c.run(t, unpaced).stream)
	}
	if c.told > 0 {
		s.Refused = float64(max(0, tr.network.overLimit-tr.workers)) / float64(len(jobs))
		s.Time = float64(tr.batchTook) / float64(c.told)
	}
	work := slices.DeleteFunc(jobs, func(j *job) bool { return j.mayFail })
	s.HasWork = len(work) > 0
	if lost := countLost(work); lost > c.forgiven {
		s.Lost = float64(lost) / float64(len(work))
	}
	return s
}

func (c Case) run(t *testing.T, client Client) *trial {
	restore := Repeatable(c.Seed)
	defer restore()
	tr := c.newTrial()
	tr.run(t, client)
	return tr
}

func countLost(jobs []*job) (lost int) {
	for _, j := range jobs {
		if !j.served {
			lost++
		}
	}
	return lost
}

// bystanderFare returns how the bystanders among the jobs did, or nil if there are none.
func bystanderFare(jobs []*job) *Fare {
	bystanders := slices.DeleteFunc(slices.Clone(jobs), func(j *job) bool { return !j.bystander })
	n := len(bystanders)
	if n == 0 {
		return nil
	}
	slices.SortFunc(bystanders, func(a, b *job) int { return cmp.Compare(a.took, b.took) })
	return &Fare{float64(countLost(bystanders)) / float64(n), bystanders[n/2].took, bystanders[n*99/100].took}
}
