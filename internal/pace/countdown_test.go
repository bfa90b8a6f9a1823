package pace

import (
	"testing"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/header"
)

// An announcement is the answer to an attempt: when it was sent, what it says is left
// of 100, and in how many seconds that is reset.
type announcement struct{ sent, remaining, reset float64 }

func follow(exact bool, answers ...announcement) *countdown {
	c := new(countdown)
	for _, a := range answers {
		c.announced(&header.Quota{Remaining: a.remaining, Limit: 100, Reset: clock.Seconds(a.reset)}, at(a.sent), exact, false)
	}
	return c
}

func TestAllowanceIsLowAtHalfOrWhenThoseInFlightCouldSpendIt(t *testing.T) {
	equal(t, "absent", low(new(header.Quota), 0), false)
	low := func(remaining, limit float64, inFlight int) bool {
		return low(&header.Quota{Remaining: remaining, Limit: limit, Reset: time.Second}, inFlight)
	}
	equal(t, "over half", low(51, 100, 0), false)
	equal(t, "half", low(50, 100, 0), true)
	equal(t, "over half, with many in flight", low(51, 100, 30), true)
	equal(t, "few of an unknown limit", low(5, 0, 0), true)
}

func TestCountdownStopsAttemptsOnlyInASpentSharedWindow(t *testing.T) {
	type answers = []announcement
	for name, tc := range map[string]struct {
		exact   bool
		answers answers
		want    clock.Instant
	}{
		"room is left":                        {true, answers{{0, 1, 60}}, 0},
		"one answer proves an exact scope":    {true, answers{{0, 0, 60}}, at(60)},
		"two do not prove a wide one":         {false, answers{{0, 1, 60}, {1, 0, 59}}, 0},
		"three do":                            {false, answers{{0, 2, 60}, {1, 1, 59}, {2, 0, 58}}, at(60)},
		"answers may come out of order":       {false, answers{{2, 0, 58}, {0, 2, 60}, {1, 1, 59}}, at(60)},
		"separate counts":                     {false, answers{{0, 2, 60}, {1, 1, 59}, {2, 0, 58}, {3, 0, 57}}, 0},
		"a near reset proves nothing":         {true, answers{{0, 0, 1}}, 0},
		"the earliest of the rounded ends":    {true, answers{{0, 2, 61}, {1, 1, 59}, {2, 0, 59}}, at(60)},
		"the count falls in the last second":  {true, answers{{0, 1, 60}, {59.5, 0, 1}}, at(60)},
		"a late fall brings the end nearer":   {true, answers{{0, 1, 60}, {58.5, 0, 1}}, at(59.5)},
		"a later window that is nearly over":  {true, answers{{0, 0, 60}, {119, 5, 1}}, 0},
		"a rise at the end is a new window":   {true, answers{{0, 0, 60}, {60, 99, 1}}, 0},
		"the next window is followed":         {true, answers{{0, 0, 60}, {60, 99, 60}, {61, 0, 59}}, at(120)},
		"a late answer from the last window":  {true, answers{{60, 0, 60}, {59, 5, 1}}, at(120)},
		"a reset that comes nearer":           {true, answers{{0, 0, 60}, {1, 0, 10}}, 0},
		"a bucket's reset moves":              {true, answers{{0, 1, 60}, {1, 0, 65}}, 0},
		"a sliding window is not full again":  {true, answers{{0, 0, 60}, {60, 0, 60}}, 0},
		"and stays known as one":              {true, answers{{0, 0, 60}, {60, 5, 60}, {120, 0, 60}}, 0},
		"until there has been a pause":        {true, answers{{0, 0, 60}, {60, 5, 60}, {200, 0, 60}}, at(260)},
		"a window that others spent":          {true, answers{{0, 5, 60}, {60, 0, 60}}, at(120)},
		"one answer without an allowance":     {true, answers{{0, 0, 60}, {1, 0, 0}}, at(60)},
		"the server stops announcing":         {true, answers{{0, 0, 60}, {200, 0, 0}}, 0},
		"a missing allowance proves no count": {false, answers{{0, 0, 60}, {1, 0, 0}}, 0},
	} {
		equal(t, name, follow(tc.exact, tc.answers...).opens(0), tc.want)
	}
}

func TestAttemptsInFlightCountAgainstTheAllowanceAndThenTrickle(t *testing.T) {
	c := follow(true, announcement{0, 5, 60})
	equal(t, "four in flight", c.opens(4), 0)
	equal(t, "five", c.opens(5), at(60))
	equal(t, "seven", c.opens(7), at(60).Add(2*trickleGap))
}

func TestAllowanceThatRefillsStopsNothing(t *testing.T) {
	var c countdown
	c.announced(&header.Quota{Reset: time.Minute, Refills: true}, at(0), true, false)
	equal(t, "opens", c.opens(0), 0)
}

func TestAllowanceIsNotFollowedOnceRefusalsHaveSetAPace(t *testing.T) {
	c := follow(true, announcement{0, 1, 60})
	c.announced(&header.Quota{Limit: 100, Reset: 59 * time.Second}, at(1), true, true)
	equal(t, "opens", c.opens(0), 0)
}
