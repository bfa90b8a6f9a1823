package pace

import (
	"testing"
	"time"

	"github.com/retry/retry/internal/clock"
)

func TestQuickestAnswerFallsAtOnceAndRisesSlowly(t *testing.T) {
	withClient(t, func(t *testing.T, _ client) {
		var w stopwatch
		for _, tc := range []struct{ took, want time.Duration }{
			{800 * ms, 800 * ms},
			{time.Minute, 900 * ms},
			{timingGap / 2, timingGap / 2},
			{ms, timingGap / 2}, // sent too soon after the last to be timed
		} {
			sent := clock.Now()
			time.Sleep(tc.took)
			w.served(sent)
			equal(t, "quickest", time.Duration(w.quickest.Load()), tc.want)
		}
	})
}

func TestDeadlineThatNoAnswerCouldHaveMetIsNoFault(t *testing.T) {
	for name, tc := range map[string]struct {
		after   time.Duration
		expired bool
		scopes  string
	}{
		"expired too soon": {100 * ms, true, ""},
		"expired late":     {2 * time.Second, true, "/a"},
		"failed quickly":   {100 * ms, false, "/a"},
	} {
		withClient(t, func(t *testing.T, p client) {
			calls := p.wave("/a", 1)
			time.Sleep(time.Second)
			p.answer(served, calls...)
			calls = p.wave("/a", 1)
			time.Sleep(tc.after)
			p.answer(Outcome{Kind: Failed, Expired: tc.expired}, calls...)
			equal(t, name, p.paths(), tc.scopes)
		})
	}
}
