package pace

import (
	"testing"
	"time"

	"github.com/retry/retry/internal/clock"
)

// retries spends the budget, and returns how many retries it paid for.
func (h *health) retries() (n int) {
	for ; h.opens() == 0 && n < 10*reserve; n++ {
		h.spend(at(0))
	}
	return n
}

func (h *health) failCalls(n int, seconds float64) {
	for range n {
		h.failed(false, clock.Forever, at(seconds), at(seconds))
	}
}

func TestSuccessesRefillTheBudgetUpToTheReserve(t *testing.T) {
	var h health
	equal(t, "retries at first", h.retries(), reserve)
	h.served(earnedBySuccess, at(0))
	h.served(earnedBySuccess, at(0))
	equal(t, "retries after two successes", h.retries(), 3)
	for range 100 {
		h.served(earnedBySuccess, at(0))
	}
	equal(t, "retries after many", h.retries(), reserve)
}

func TestProbesSpreadOutAsAnOutageLasts(t *testing.T) {
	var h health
	h.failCalls(1, 0)
	h.retries()
	for seconds, want := range map[float64]time.Duration{0: shortestProbe, 16: 2 * time.Second, 600: longestProbe / 2} {
		h.spend(at(seconds))
		equal(t, "gap", h.opens().Sub(at(seconds)), want)
	}
	h.spend(at(600))
	h.served(0, at(600))
	equal(t, "gap after a success", h.opens().Sub(at(600)), shortestProbe)
}

func TestServiceIsDownAfterManyFailedCallsOrSomeOverASecond(t *testing.T) {
	var h health
	h.failCalls(reserve/3-1, 0)
	equal(t, "few, for long", h.down(at(5)), false)
	h.failCalls(1, 0.5)
	equal(t, "some, briefly", h.down(at(0.9)), false)
	equal(t, "some, for a second", h.down(at(1)), true)
	h.failCalls(reserve-reserve/3, 0.5)
	equal(t, "many, briefly", h.down(at(0.5)), true)
	h.served(0, at(1))
	equal(t, "after a success", h.down(at(5)), false)
}

func TestServiceIsDownOnlyWhileItsFailuresOrProbesAreRecent(t *testing.T) {
	var h health
	h.failCalls(reserve, 0)
	equal(t, "long after", h.down(at(60)), false)
	h.failCalls(1, 60)
	equal(t, "after another failure", h.down(at(61)), true)
	h.retries()
	h.spend(at(120))
	equal(t, "while a probe is under way", h.down(at(121)), true)
}

func TestFailedRetriesDoNotShowThatAServiceIsDown(t *testing.T) {
	var h health
	for range reserve {
		h.failed(true, clock.Forever, at(0), at(0))
	}
	equal(t, "down", h.down(at(5)), false)
}

func TestSlowFailuresFromBeforeASuccessAreIgnored(t *testing.T) {
	var h health
	h.served(0, at(5))
	h.served(0, at(1))
	for range reserve {
		h.failed(false, clock.Forever, at(4), at(6))
	}
	equal(t, "down", h.down(at(6)), false)
}
