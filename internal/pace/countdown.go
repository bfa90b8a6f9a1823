package pace

import (
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/header"
)

// low reports whether an announced allowance may run out soon, and so is worth following.
func low(a *header.Quota, inFlight int) bool {
	return a.Reset > 0 && a.Remaining <= max(a.Limit/2, float64(2*(inFlight+2*provingAnswers)))
}

// A countdown follows the allowances that a scope's answers announce. If they show one
// fixed window that all its requests share, it stops attempts when that is spent, which
// spares the refusals. Any other kind of limit is left to the controller.
type countdown struct {
	end                clock.Instant // of the window
	highest, remaining float64       // the most and the least that was announced in it
	answers            float64       // that announced it

	shared bool // each answer took one from the same count
	moving bool // it is no fixed window
}

// provingAnswers is how many answers it takes to show that different requests share a count.
const provingAnswers = 3

// announced takes in the allowance in the answer to an attempt. exact is whether all the
// scope's requests are the same, so that they are sure to share it. Refusals are the truth,
// so nothing is followed if overruled, which says that they have set a pace.
func (c *countdown) announced(a *header.Quota, sent clock.Instant, exact, overruled bool) {
	// The server counted the request on arrival, however slow its answer was.
	end := sent.Add(a.Reset)
	switch same := end.Sub(c.end).Abs() <= 2*rounding; {
	case a.Reset == 0:
		c.shared = c.shared && sent < c.end // the server has stopped announcing it
		return
	case !same && end < c.end && a.Reset < 2*rounding:
		return // a late answer from the window before
	case same && (c.end.Sub(sent) > rounding || a.Remaining <= c.remaining):
		c.end, c.answers = min(c.end, end), c.answers+1
		c.highest, c.remaining = max(c.highest, a.Remaining), min(c.remaining, a.Remaining)
	default:
		// A bucket's reset moves before it is reached. A sliding window is not full after one.
		early := c.end.Sub(sent)
		c.moving = early > 2*rounding || early.Abs() <= 2*rounding && (c.moving || c.remaining == 0 && a.Remaining+1 < a.Limit/2)
		c.end, c.highest, c.remaining, c.answers = end, a.Remaining, a.Remaining, 1
	}
	if overruled || c.moving || a.Refills || c.highest-c.remaining+1 < c.answers {
		c.shared = false
	} else if (exact || c.answers >= provingAnswers) && a.Reset > 2*rounding { // a nearer reset is mostly rounding
		c.shared = true
	}
}

// opens returns when there is room for another attempt. Those in flight are counted
// although the server may have counted them too; their answers put that right. After the
// reset they go gently, until one brings back the new allowance.
func (c *countdown) opens(inFlight float64) clock.Instant {
	short := inFlight - c.remaining
	if !c.shared || short < 0 {
		return 0
	}
	return c.end.Add(time.Duration(short) * trickleGap)
}
