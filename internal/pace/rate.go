package pace

import (
	"cmp"
	"math"
	"time"

	"github.com/retry/retry/internal/clock"
)

// A rate is a speed limit learned from refusals.
//
// A token bucket is empty whenever it refuses, so what it accepted between two
// refusals, over the time between them, is its refill rate. Attempts go just under
// that for a while, then ever faster, until the next refusal measures it again.
type rate struct {
	limit         float64 // attempts a second; zero when not pacing
	next, takenAt time.Duration
	nextOut       time.Duration // for leave
	kind          Kind          // of the refusals that it answers to

	// limit follows a curve that stays near base until progress, which takes this
	// many cycles to get there, reaches 1.
	base, cycles, progress float64

	measured float64 // the last measure of the accepted rate
	ceiling  float64 // the last rate that was refused before the curve had risen
	sharedAt float64 // the rate when another client was last noticed
	yields   int     // long measures in a row that ended in a refusal we did not provoke
	floor    float64 // the least that the next measure can set
	mark     ticket  // where the next measure starts
	missed   int     // refusals since mark that were put down to chance
	cut      uint64  // the tickets up to this one were sent at an earlier rate
	sure     bool    // base comes from a long measure
	served   bool    // something sent since cut has been served

	run   run
	stall stall
}

// These were tuned together on the simulator's scenarios and random draws.
const (
	// A cycle lasts this long or this many attempts, whichever is more. Its one refusal
	// then costs under 2%, and a lifted limit is left behind within ten seconds.
	cycleSeconds, cycleAttempts = 7.2, 70
	// Time beyond this many gaps is idle, and ages a measure with no attempts.
	idleGaps = 10
	// The curve is base × exp(rise × progress^steepness), which meets a known limit
	// gently. At the knee it is a quarter up, so the limit has moved, and it is let go.
	rise, steepness, knee = 0.04, 9, 1.22
	// A refusal takes a round trip to come back, so the rate takes several to double,
	// and several attempts.
	doublingTrips, doublingSeconds, maxStep = 5.5, 0.05, 1.25
	// Until the first measure it starts at no less than this, and doubles this much sooner.
	leastGuess, firstHaste = 10, 1.2
	// Pacing ends when it allows this many times what is asked of it.
	unused = 1000

	// A measure is trusted for this many times its length, within minCycles and one cycle,
	// or firstCycles for the first.
	trust, minCycles, firstCycles = 28, 0.18, 0.3
	// The base is this far under the measure.
	margin = 0.012
	// A refusal that ends a long measure before the curve has risen shows another client
	// probing, and all probe less often. If the rate then halves, it was the limit that fell.
	longMeasure, sharedCycles, fell = 0.08, 5, 0.45
	// After this many in a row, from a greedy client or by chance, it is our turn to probe.
	maxYields = 10
	// A measure may be too low if it is this far under any refused rate, or if it has
	// grown. Its growth is then raised to this power.
	roomToTry, gain = 1.2, 5
	// One refusal, which may be chance, leaves at least this share of the rate. Any
	// number in a row leave deepestCut, or two a second if that is less, so that speed
	// returns soon after an incident.
	oneCut, deepestCut = 0.65, 1.0 / 16
	// After a cut the bucket gets this many tokens in hand, to absorb network jitter.
	cushion = 3

	// timerSlack is how late a timer may fire and have its lost time made up.
	timerSlack = 2 * time.Millisecond
)

func (r *rate) paced() bool { return r.limit > 0 }

func (r *rate) lowest() float64 { return min(r.base*deepestCut, 2) }

// inCycles returns the length of a stretch of attempts.
func inCycles(attempts, seconds float64) float64 {
	return min(attempts/cycleAttempts, seconds/cycleSeconds)
}

// seconds is never zero, which virtual time allows.
func seconds(d time.Duration) float64 { return max(d.Seconds(), 1e-6) }

// start begins pacing at a guess. The refusals began at since.
func (r *rate) start(f refusal, guess float64, since, now time.Duration) {
	*r = rate{kind: f.kind, cut: f.latest, mark: f.ticket, run: run{from: since, to: since, first: true}}
	r.set(guess, minCycles, now)
	r.progress, r.next = knee, now+clock.Seconds(1/guess)
}

func (r *rate) set(base, cycles float64, now time.Duration) {
	r.base, r.limit, r.floor = base, base, base
	r.cycles, r.progress, r.takenAt = cycles, 0, now
}

// take moves along the curve for one attempt, and sets when the next may go.
func (r *rate) take(t *ticket, rtt, now time.Duration) {
	if !r.paced() {
		return
	}
	elapsed := (now - r.takenAt).Seconds()
	r.takenAt, t.rate = now, r.limit
	if r.stall != flowing {
		if t.single = true; !t.forced { // the next waits for this one's refusal
			r.next = now + max(rtt*3/2, clock.Seconds(1/r.limit))
		}
		return
	}
	doubling := doublingTrips*rtt.Seconds() + doublingSeconds
	if r.run.first {
		doubling /= firstHaste
	}
	r.limit *= min(maxStep, math.Exp2(elapsed/doubling))
	idle := elapsed - idleGaps/r.limit
	if r.progress += max(inCycles(1, elapsed), idle/cycleSeconds) / r.cycles; r.progress < knee {
		r.limit = min(r.limit, r.base*math.Exp(rise*math.Pow(r.progress, steepness)))
	}
	if r.limit > 2*r.base && r.limit*elapsed > unused {
		*r = rate{}
	} else if !t.forced {
		r.next = max(r.next, now-timerSlack) + clock.Seconds(1/r.limit)
	}
}

// leave applies the limit again to an attempt that has queued elsewhere since take.
// That queue may release faster, and may have filled before the limit fell.
func (r *rate) leave(t *ticket, now time.Duration) bool {
	if !r.paced() || t.forced {
		return true
	}
	if r.stall != flowing {
		return t.single
	}
	gap := clock.Seconds(1 / r.limit)
	if r.nextOut-now > cushion*gap+timerSlack {
		return false
	}
	t.rate, r.nextOut = r.limit, max(r.nextOut, now)+gap
	return true
}

// nextFor is next for a call. One that is spared waits an extra gap, and each
// further failure doubles that, so that the same call is not unlucky every time.
func (r *rate) nextFor(c *Call) time.Duration {
	if !r.paced() || !c.spared() {
		return r.next
	}
	return clock.Add(r.next, clock.Seconds(math.Exp2(float64(min(c.failures, 4)-2))/r.limit))
}

// refused takes in a refusal, of which a share noise would come at any rate. If it
// ends a measure, it cuts the rate and returns the measure's length in cycles.
func (r *rate) refused(f refusal, noise float64, longestGap, now time.Duration) (length float64) {
	r.kind, r.floor = f.kind, max(r.floor*oneCut, r.lowest())
	if f.number <= r.cut { // it shows only that the bucket was still empty
		if f.number > r.mark.number {
			r.mark, r.missed = f.ticket, 0
		}
		return 0
	}
	from := r.mark.sent
	accepted := float64(f.number) - float64(r.mark.number) - 1 - float64(r.missed)
	r.cut, r.mark, r.missed = f.latest, f.ticket, 0
	if accepted < 1 {
		r.stall = max(r.stall, guessing)
		if !f.told {
			r.next = max(r.next, now+min((now-r.run.to)/2, longestGap))
		}
		return 0
	}
	if r.run.from == from && !r.run.first {
		r.run.to, r.run.accepted = f.sent, r.run.accepted+accepted
	} else if r.served {
		r.run = run{from: from, to: f.sent, accepted: accepted}
	}
	r.stall, r.served = flowing, false

	// The bucket held half a token more, on average. Some of the noise is made up for, but
	// not all, so that a wrong estimate of it fades.
	took := seconds(f.sent - from)
	length = inCycles(accepted, took)
	r.settle((accepted+0.5)/took/(1-0.7*noise), f, length, now)
	return length
}

// settle sets the curve from a measure of the accepted rate.
func (r *rate) settle(measured float64, f refusal, length float64, now time.Duration) {
	refusedAt := cmp.Or(f.rate, r.limit) // zero if it took its turn before pacing began

	if f.forced { // the pace is not all that is being sent
		refusedAt = max(refusedAt, measured)
	}
	base := min(refusedAt, max(measured, min(r.floor, oneCut*refusedAt)))
	cycles := min(1, max(minCycles, trust*length))
	if r.measured == 0 {
		cycles = min(cycles, firstCycles)
	}
	provoked, long := r.progress >= 1, length > longMeasure
	switch {
	case provoked:
		base *= r.overflow(measured, refusedAt)
	case long && r.sure:
		cycles, r.sharedAt = sharedCycles, base
	case measured < fell*r.sharedAt:
		r.sharedAt = 0
	default: // the base was too high
		cycles = max(cycles, r.cycles)
	}
	if provoked {
		r.yields = 0
	} else if r.ceiling = refusedAt; long {
		if r.yields++; r.yields >= maxYields {
			cycles = minCycles
		}
	}
	r.set(base*(1-margin), cycles, now)
	r.measured, r.sure, r.next = measured, long && base <= measured, now+clock.Seconds(cushion/base)
}

// overflow returns the factor by which a measure may be too low, because the bucket
// was full for part of it. It goes at most halfway to a rate that was refused.
func (r *rate) overflow(measured, refusedAt float64) float64 {
	if room := min(refusedAt, cmp.Or(r.ceiling, refusedAt)) / measured; room > roomToTry {
		return math.Sqrt(room)
	}
	return max(1, min(math.Pow(measured/r.measured, gain), math.Sqrt(refusedAt/measured)))
}
