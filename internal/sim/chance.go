package sim

import (
	"iter"
	"math"
	"math/rand/v2"
	"runtime"
	"time"

	"github.com/retry/retry/internal/jitter"
)

// A purpose selects one of a seed's random sequences, so that drawing more for one
// purpose does not change what another gets. Published figures depend on these numbers.
type purpose uint64

const (
	forScenarioNetwork purpose = 1
	forParams          purpose = 2
	forWorld           purpose = 7
	forWorldNetwork    purpose = 9
	forStreet          purpose = 11
	forStreetServer    purpose = 13
	forArrivals        purpose = 15
	forStreetNetwork   purpose = 17
	forSlowAnswers     purpose = 21
	forLongPolls       purpose = 23
	forFallingLimit    purpose = 25
	forModels          purpose = 27
)

func newRand(seed uint64, p purpose) *rand.Rand { return rand.New(rand.NewPCG(seed, uint64(p))) }

// Repeatable seeds this library's jitter and runs goroutines on one processor, until restore
// is called. Both hold for the whole process, so no test may run in parallel. What is left to
// chance is the order of timers that are due at the same instant.
func Repeatable(seed uint64) (restore func()) {
	restoreJitter, processors := jitter.Seed(seed), runtime.GOMAXPROCS(1)
	return func() {
		restoreJitter()
		runtime.GOMAXPROCS(processors)
	}
}

// between draws a number from low to high, spread evenly over the orders of magnitude.
func between(r *rand.Rand, low, high float64) float64 { return low * math.Pow(high/low, r.Float64()) }

func oneOf[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

// inTurn picks by the seed itself, so that a run of seeds has equally many of each choice.
func inTurn(seed uint64, choices []string) string { return choices[seed%uint64(len(choices))] }

// arrivals yields the numbers and times of independent arrivals, up to the first one past span.
func arrivals(r *rand.Rand, perSecond float64, span time.Duration) iter.Seq2[int, time.Duration] {
	return func(yield func(int, time.Duration) bool) {
		for n, at := 0, time.Duration(0); at < span; n++ {
			at += seconds(r.ExpFloat64() / perSecond)
			if !yield(n, at) {
				return
			}
		}
	}
}
