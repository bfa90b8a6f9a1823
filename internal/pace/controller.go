package pace

import (
	"math"
	"time"

	"github.com/retry/retry/internal/clock"
)

// A state is what a controller is holding its attempts to.
type state uint8

const (
	free    state = iota // nothing
	easing               // a rate that rises fast whatever is refused, until nobody waits
	capped               // a number in flight
	paced                // a rate
	blocked              // one probe at a time, because even a slowed attempt was refused
)

// A controller decides how fast the attempts of one scope go. It is a state machine with
// no lock and no clock. Its events are scheduled, sent, accepted and refused, and its
// output is opens.
//
// After a refusal it runs just under what the server was accepting, for a calm period.
// Then it climbs ever faster, until the next refusal measures the limit again.
type controller struct {
	state    state
	meter    meter
	evidence evidence

	inFlight    int
	refusalTime time.Duration // how long a refusal takes to come back, smoothed
	answerTime  time.Duration // the same for other answers
	throttles   bool          // the latest refusal was Throttled, and not merely Busy

	slowedAt clock.Instant // when it last began to slow attempts
	next     clock.Instant // the earliest for the next attempt
	lastSent clock.Instant
	shed     bool // a call has been turned away since then

	// The level is a rate, or when capped a number in flight. It climbs from base.
	base, previousBase float64
	climbed            time.Duration // for which attempts have waited since base was set
	peak               float64       // the highest base at which many in a row were accepted
	refusedRate        float64       // the level at which the latest refusals began
	closedFor          time.Duration // how long those lasted, if the state was blocked

	// The signs for and against a cap.
	mostAccepted int // the most that were in flight before a success, since the last refusal
	streak       int // refusals in a row that came with at least so many in flight
	misses       int // refusals in a row that the cap should have prevented

	refusingSince, lastRefused clock.Instant // the first refusal since the last success, or zero; and the latest
	longestRefusal             time.Duration // that has ended in a success

	toldUntil, toldAt clock.Instant // when the server says that it will accept again, and when it first said so
	heldUntil         clock.Instant // toldUntil, once it is believed
}

const (
	// The level starts this far under the measure, and is back at it after a calm period.
	// It is a third higher after three, and ten times after five.
	margin = 0.03
	// A calm period lasts for this many requests, so that its one climb costs about 2%.
	calmRequests = 60
	// A slow rate must not long outlive its cause. So, beyond a few seconds, a calm period
	// lasts at most one part in this many of the time for which refusals have been coming.
	calmShare = 2
	// A measure that differs from the one before by more than this factor may be wrong. Its
	// calm lasts only for shortestCalm requests, or as many round trips.
	agreement, shortestCalm = 1.4, 4
	// A climb ends above its own average, so the next starts up to this much higher.
	maxLift = 1.1
	// If lone refusals take the rate under this share of its peak, they may be noise.
	sunk = 0.8
	// When blocked, the gap between probes is at most this share of the time blocked so far.
	gapShare = 0.6
	// probeCost is how many requests' time a probe is worth. It shortens the gaps at a
	// fast server, where finding the end of a window late would waste much.
	probeCost = 20
	// A cap is tried if answers take this many times as long as refusals, and is given up
	// after as many misses.
	capRatio = 3
	// Servers round their delays to whole seconds.
	rounding = time.Second
	// timerSlack is how late a timer may fire and have its lost time made up.
	timerSlack = 2 * time.Millisecond
)

func (c *controller) slowing() bool { return c.state > easing }

// onTrial reports whether it has yet to be shown that 503s are a limit.
func (c *controller) onTrial() bool { return !c.throttles && c.evidence.credit < convincing }

// byChance returns how many refusals together are still no sign of a limit.
func (c *controller) byChance() float64 { return convincing * (3 - 2*one(c.throttles)) }

// doubtful reports whether the pace rests on too little for a call to be failed by it: too
// few were refused at full speed, or too small a share. Twice the share is asked of 503s.
func (c *controller) doubtful() bool {
	e := &c.evidence
	return c.state == easing || c.slowing() && (e.fast.refused < maxCredit || e.fastShare() < helpful/(2-one(c.onTrial())))
}

// confirmed reports whether the last two measures of the limit agree.
func (c *controller) confirmed() bool {
	return max(c.base, c.previousBase) < agreement*min(c.base, c.previousBase)
}

// calm returns the length of the calm period in seconds.
func (c *controller) calm() float64 {
	rate, requests, closed := c.base, float64(shortestCalm), c.closedFor.Seconds()
	switch c.state {
	case easing:
		return c.refusalTime.Seconds() + 0.5/rate
	case capped:
		rate /= max(c.answerTime, c.refusalTime).Seconds()
	}
	if c.confirmed() {
		requests, closed = calmRequests, shortestCalm*closed
	}
	// Under random refusals few are ever accepted in a row, so their measure earns little calm.
	if run := c.meter.longestRun(); c.state == paced && run < leastSample/2 {
		requests, closed = min(requests, run), 0
	}
	earned := max(longestProbe/2, c.lastRefused.Sub(c.slowedAt)/calmShare).Seconds()
	// A window shows whether a rate is too high only at its end, so the calm outlasts one.
	return max(min(requests/rate, earned), shortestCalm*c.refusalTime.Seconds(), closed)
}

// level returns the rate, or the cap.
func (c *controller) level() float64 {
	x := c.climbed.Seconds() / c.calm()
	if c.state == capped {
		return c.base + x*x
	}
	return c.base * min(math.Exp(margin*(math.Expm1(x)/(math.E-1)-1)), math.MaxFloat32)
}

// gap returns the expected time between attempts.
func (c *controller) gap() time.Duration {
	switch c.state {
	case free:
		return 0
	case capped:
		return clock.Seconds(c.answerTime.Seconds() / c.level())
	}
	return clock.Seconds(1 / c.level())
}

// opens returns the earliest instant for the next attempt, unless an event comes first.
func (c *controller) opens() clock.Instant {
	if needed := float64(c.inFlight + 1); c.state == capped && needed > c.level() {
		return c.lastSent.Add(clock.Seconds(c.calm()*math.Sqrt(needed-c.base)) - c.climbed)
	}
	return max(c.next, c.heldUntil)
}

// scheduled gives the next place in the pace to an attempt that has waited this long for
// it. The level climbs only while it is holding attempts back, and so being tested.
func (c *controller) scheduled(waited time.Duration, now clock.Instant) {
	idle, last := now.Sub(c.lastSent), c.meter.last()
	slack := timerSlack
	if c.shed { // that call was held back too, and the turn that it missed is not lost
		waited, slack = max(waited, 2*max(longestProbe, c.gap())), c.gap()/2
	}
	c.climbed += min(waited, idle)
	if c.state == blocked || c.state == paced && c.lastSent <= last.to && now.Sub(last.to) > rounding+c.gap() {
		// The server was refusing until now, for all that is known.
		last.to = now - 1 // the attempt that leaves now counts as after it
		c.rebase()
	}
	switch {
	case c.state == blocked: // if this probe is not refused in good time, the rest follow
		c.closedFor = c.lastRefused.Sub(last.from) * time.Duration(one(c.throttles))
		c.state, c.next = paced, now.Add(max(2*c.refusalTime, min(c.gap(), longestProbe)))
	case c.state == easing && waited == 0:
		c.letGo()
	case c.state == easing, c.state == paced:
		c.next = max(c.next, now.Add(-max(slack, timerSlack))).Add(c.gap())
	}
	if idle > 2*longestWindow+waited { // the measure is out of date
		c.previousBase, c.closedFor = 0, 0
	}
}

// sent takes in an attempt that is leaving, whether it was scheduled or not.
func (c *controller) sent(forced bool, now clock.Instant) ticket {
	t := ticket{sent: now, forced: forced, inFlight: c.inFlight, overCap: float64(c.inFlight) >= c.base}
	c.meter.accepted++
	c.inFlight++
	c.lastSent, c.shed = now, false
	return t
}

// rebase starts a new climb from what the meter reads.
func (c *controller) rebase() {
	c.base, c.climbed = c.meter.rate(c.refusalTime), 0
	if !c.meter.last().repeated && c.refusedRate > c.base {
		c.base *= min(math.Cbrt(c.refusedRate/c.base), maxLift)
	}
}

// letGo stops holding attempts back. What was measured is kept.
func (c *controller) letGo() { c.state, c.next, c.heldUntil = free, 0, 0 }

// ease lets go, but gently, in case there is a limit after all.
func (c *controller) ease() {
	if c.slowing() {
		c.rebase()
		c.state, c.next, c.heldUntil = easing, 0, 0
	}
}

// accepted takes in the answer to an attempt that the limit let through.
func (c *controller) accepted(t ticket, now clock.Instant) {
	if t.sent > c.lastRefused {
		c.mostAccepted = max(c.mostAccepted, t.inFlight)
	}
	c.evidence.run, c.answerTime = 0, smooth(c.answerTime, now.Sub(t.sent))
	if !c.slowing() || t.sent <= c.slowedAt {
		c.evidence.sentFast(0)
	} else if !t.forced {
		c.evidence.servedSlowly()
	}
	if c.refusingSince != 0 && t.sent >= c.refusingSince {
		c.longestRefusal = max(c.longestRefusal, min(now.Sub(c.refusingSince), longestWindow))
		c.refusingSince, c.toldUntil, c.heldUntil = 0, 0, 0
		if c.state == blocked {
			c.state, c.next = paced, now
		}
		if c.slowing() && c.meter.incident(now) {
			c.ease()
			c.base = max(c.base, 1/shortestProbe.Seconds())
		}
		// Noise beside a limit takes the rate down step by step. Only going faster can tell.
		if c.state == paced && c.base < sunk*c.peak && !c.meter.last().repeated {
			c.evidence.credit = -1
		}
		c.dismissNoise()
	}
	if c.state == capped && !c.capExplains() {
		c.state = paced
		c.rebase()
	}
}

// dismissNoise lets go if slowing down has not helped.
func (c *controller) dismissNoise() {
	if c.evidence.credit < 0 {
		c.evidence.dismiss()
		c.ease()
	}
}

// refused takes in a refusal, and the delay that it asked for, if any.
func (c *controller) refused(t ticket, kind Kind, delay time.Duration, now clock.Instant) {
	// An attempt is fresh if it was sent after the latest refusals had been acted on.
	slowed, fresh := c.slowing() && t.sent > c.slowedAt, t.sent > c.meter.last().to
	c.throttles, c.lastRefused, c.refusalTime = kind == Throttled, now, smooth(c.refusalTime, now.Sub(t.sent))
	if c.refusingSince == 0 && fresh {
		c.refusedRate = c.level() * one(c.state == paced)
		if c.state == paced && c.confirmed() && c.meter.accepted-c.meter.last().accepted > leastSample {
			c.peak = max(c.peak, c.base)
		}
		c.streak = (c.streak + 1) * int(one(t.inFlight >= c.mostAccepted))
		c.refusingSince, c.previousBase, c.closedFor, c.mostAccepted = now, c.base, 0, 0
	}
	c.meter.refused(t.sent, now)
	c.weigh(t, slowed, now)
	if !c.slowing() {
		return
	}
	// A cap that was given up is tried again if refusals keep coming at the most in flight.
	if c.state == paced && c.streak >= convincing && c.answerTime >= capRatio*c.refusalTime {
		c.state, c.base, c.previousBase, c.streak, c.misses, c.next = capped, float64(t.inFlight), 0, 0, 0, 0
		t.overCap = true
	}
	if c.state == capped && c.lowerCap(t, slowed, fresh) {
		c.climbed, c.lastSent = 0, now
		return
	}
	c.state = paced
	c.rebase()
	c.next = now.Add(min(c.gap(), longestProbe))
	if c.meter.last().repeated && !c.onTrial() {
		c.block(delay, now)
	}
}

// weigh counts a refusal as evidence, and starts or stops slowing attempts if that is enough.
func (c *controller) weigh(t ticket, slowed bool, now clock.Instant) {
	e := &c.evidence
	switch {
	case !slowed:
		e.sentFast(1)
		if !c.slowing() && e.excess >= c.byChance() {
			c.state, c.slowedAt, c.previousBase, c.peak = capped, now, 0, 0
			e.credit = one(c.throttles) * maxCredit * 3 / 4
		}
	case !t.forced && c.state != capped && t.sent > c.slowedAt.Add(c.refusalTime): // the first measure takes a round trip
		// A run of refusals is one event, but a 503 on trial gets no such benefit.
		e.slowed.refused++
		e.credit -= one(e.run == 0 || c.onTrial())
	}
	// Noise seldom refuses many in a row.
	e.run++
	if e.run > c.byChance() {
		e.credit = max(e.credit, min(e.run-c.byChance(), maxCredit))
	}
	if !c.throttles {
		c.dismissNoise()
	}
}

// capExplains reports whether the refusals could be for having too many in flight.
func (c *controller) capExplains() bool {
	return (c.answerTime == 0 || c.answerTime >= capRatio*c.refusalTime) && c.misses <= capRatio
}

// lowerCap sets the cap after a refusal, and reports whether a cap still makes sense.
func (c *controller) lowerCap(t ticket, slowed, fresh bool) bool {
	switch {
	case !slowed: // once the first wave is back, what is left in flight was accepted
		c.base = float64(c.inFlight)
	case t.overCap && fresh:
		c.base, c.misses = float64(t.inFlight), 0
	case !t.overCap: // one miss may be chance
		c.misses++
		c.base -= one(fresh && c.misses > 1)
	}
	return c.base > 0 && c.capExplains()
}

// block sets when to probe a server that is refusing everything.
func (c *controller) block(delay time.Duration, now clock.Instant) {
	blockedFor := now.Sub(c.meter.last().from)
	gap := clock.Seconds(min(gapShare*blockedFor.Seconds(), math.Sqrt(probeCost*blockedFor.Seconds()/c.base)))
	gap = min(max(gap, min(shortestProbe, 3*blockedFor)), longestProbe)
	c.state = blocked
	if !c.throttles { // it may be an outage, whose end should not be found late
		c.next = max(c.next, now.Add(min(gap, busyGrace/4)))
		return
	}
	if delay > 2*rounding {
		gap = max(gap, rounding)
	}
	c.next = max(c.next, now.Add(gap))
	if delay == 0 {
		return
	}
	// Many servers always ask for a whole window, however soon they will accept. So a
	// delay holds other calls only once a later refusal has named the same end.
	if end := now.Add(delay); end.Sub(c.toldUntil).Abs() > rounding {
		c.toldUntil, c.toldAt, c.heldUntil = end, now, 0
	} else if now.Sub(c.toldAt) > 2*rounding {
		c.heldUntil = min(c.toldUntil, end)
	}
	c.next = min(c.next, c.toldUntil)
}

// smooth moves a mean a quarter of the way to a sample. It is never zero.
func smooth(mean, sample time.Duration) time.Duration {
	if mean == 0 {
		mean = sample
	}
	return max(mean+(sample-mean)/4, time.Microsecond)
}
