package pace

import (
	"time"

	"github.com/retry/retry/internal/clock"
)

// A Quota is an allowance that a response announced. The zero value is none.
type Quota struct {
	Remaining float64
	Reset     time.Duration // until the allowance is renewed
	Refill    float64       // a second, if it is renewed steadily
}

func (q Quota) spent() bool { return q.Reset > 0 && q.Remaining == 0 }

// quota keeps the attempts in flight within the latest allowance.
type quota struct {
	known           bool
	remaining       float64
	refill          float64
	readAt, resetAt time.Duration
	since           uint64 // the tickets up to this one were sent before readAt
}

// minRelease spaces the attempts after a reset, until one brings back the new allowance.
const minRelease = 100 * time.Millisecond

// update takes in the answer to t. latest is the scope's latest ticket.
func (q *quota) update(announced Quota, t ticket, latest uint64, now time.Duration) {
	newer := !q.known || t.number > q.since
	if announced.Reset == 0 {
		q.known = q.known && (!newer || now < q.resetAt && !t.forced)
		return
	}
	if announced.Remaining > 0 && announced.Refill == 0 && announced.Reset < now-t.sent { // its window may be over
		q.known = q.known && !newer
		return
	}
	// Of two answers that overlapped, the lower was counted later, unless it took so
	// long to arrive that its window may be over.
	lower := announced.Remaining < q.remaining+q.refill*(now-q.readAt).Seconds() && announced.Reset > now-t.sent
	if newer || lower {
		*q = quota{true, announced.Remaining, announced.Refill, now, clock.Add(now, announced.Reset), latest}
	}
}

// opens returns when there is room for one more attempt. Those in flight are counted
// although the server may have counted them too; their answers put that right.
func (q *quota) opens(inFlight int, rtt time.Duration) time.Duration {
	short := float64(inFlight+1) - q.remaining
	switch {
	case !q.known || short <= 0:
		return 0
	case q.refill > 0:
		return clock.Add(q.readAt, clock.Seconds(short/q.refill))
	}
	return clock.Add(q.resetAt, clock.Seconds((short-1)*max(2*rtt, minRelease).Seconds()))
}

// spentUntil is opens, if the server has said that nothing remains.
func (q *quota) spentUntil() time.Duration { return q.opens(0, 0) }
