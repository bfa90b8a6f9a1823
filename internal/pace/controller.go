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

	inFlight                int
	refusalTime, answerTime time.Duration // how long a refusal, and any other answer, takes to come back
	throttles               bool          // the latest refusal was Throttled, and not merely Busy
	reopened                bool          // a slowed attempt has been served, so the refusals are known to end
	shed                    bool          // a call has been turned away since lastSent

	slowedAt, lastSent, next clock.Instant // next is the earliest for another attempt

	// The level is a rate, or when capped a number in flight. It climbs from base.
	base        float64
	calm        float64       // the length of the calm period, in seconds
	climbed     time.Duration // for which attempts have waited since base was set
	refusedRate float64       // the level at which the latest refusals began
	cost        time.Duration // for which those stopped work, or asked to
	misses      float64       // refusals that the cap should have prevented; one is forgiven in each calm

	refusingSince, lastRefused clock.Instant // the first refusal since the last success, or zero; and the latest
	toldUntil, toldAt          clock.Instant // when the server says that it will accept again, and when it first said so
	heldUntil                  clock.Instant // toldUntil, once it is believed
}

const (
	// The level starts this far under the measure, and is back at it after a calm period.
	// It is a fifth higher after three, and five times as high after five.
	margin = 0.02
	// A calm period lasts for at most this many requests. Its one climb then costs 1 or 2%.
	calmRequests = 50
	// A measure earns a calm this many times as long as the run of successes that led to
	// it. So one that rests on little, as under random refusals, is soon left behind.
	calmGrowth = 2
	// A calm period lasts at least this many times what the last refusal cost.
	calmCosts = 4
	// A climb ends above its own average, so the next starts this much of the way to its end.
	lift = 0.45
	// When blocked, the gap between probes is at most this share of the time blocked so far.
	gapShare = 0.8
	// probeCost is how many requests' time a probe is worth. It shortens the gaps at a
	// fast server, where finding the end of a window late would waste much.
	probeCost = 12
	// An attempt that has not been refused after this many times refusalTime was accepted.
	// If answers take longer than that, it is worth trying a cap.
	roundTrips = 3
	// Servers round their delays to whole seconds.
	rounding = time.Second
	// timerSlack is how late a timer may fire and have its lost time made up.
	timerSlack = 2 * time.Millisecond
)

// level returns the rate, or the cap.
func (c *controller) level() float64 {
	calms := c.climbed.Seconds() / c.calm
	if c.state == capped {
		return c.base + calms*calms
	}
	return c.base * min(math.Exp(margin*(math.Expm1(calms)/(math.E-1)-1)), math.MaxFloat32)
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
		return c.lastSent.Add(clock.Seconds(c.calm*math.Sqrt(needed-c.base)) - c.climbed)
	}
	return max(c.next, c.heldUntil)
}

// scheduled gives the next place in the pace to an attempt that has waited this long for
// it. The level climbs only while it is holding attempts back, and so being tested.
func (c *controller) scheduled(waited time.Duration, now clock.Instant) {
	slack := timerSlack
	if c.shed { // that call was held back too, and the turn that it missed is not lost
		waited, slack = max(waited, 2*max(longestProbe, c.gap())), max(slack, c.gap()/2)
	}
	c.climbed += min(waited, now.Sub(c.lastSent))
	switch last := c.meter.last(); {
	case c.state == blocked: // if this probe is not refused in good time, the rest follow
		last.to = now - 1 // the server was refusing until now, for all that is known
		if c.throttles {
			c.cost = max(c.cost, c.lastRefused.Sub(last.from))
		}
		c.pace()
		c.next = now.Add(max(roundTrips*c.refusalTime, min(c.gap(), longestProbe)))
	case c.state == paced && waited == 0 && c.level() > 2*c.base: // the limit is gone, and nobody waits
		c.letGo()
	case c.state == paced:
		c.next = max(c.next, now.Add(-slack)).Add(c.gap())
	}
}

// sent takes in an attempt that is leaving, whether it was scheduled or not.
func (c *controller) sent(now clock.Instant) {
	c.meter.accepted++
	c.inFlight++
	c.lastSent, c.shed = now, false
}

// pace starts a new climb from the rate that the meter reads.
func (c *controller) pace() {
	c.state, c.base, c.climbed = paced, c.meter.rate(c.refusalTime), 0
	if !c.meter.last().repeated {
		c.base *= math.Pow(max(1, c.refusedRate/c.base), lift)
	}
	// The dearer a refusal is, the rarer it should be. That also makes the calm outlast a
	// window, which shows only at its end whether a rate is too high. But a measure that
	// rests on a short run earns no such trust.
	run, cost := c.meter.lastRun(), c.refusalTime
	if run >= leastSample/2 {
		cost = max(cost, c.cost)
	}
	earned := min(calmGrowth*run, calmRequests) / c.base
	c.calm = min(max(earned, calmCosts*cost.Seconds()), longestWindow.Seconds()) // or a lifted limit would be left late
}

// ramp climbs in a few round trips, because what was measured may no longer hold. Unlike
// letGo it does not send every waiter at once, in case there is a limit after all.
func (c *controller) ramp() {
	if c.state != free {
		c.pace()
		c.base, c.next, c.heldUntil = max(c.base, 1/shortestProbe.Seconds()), 0, 0
		c.calm = c.refusalTime.Seconds() + 0.5/c.base
	}
}

// letGo stops holding attempts back. What was measured is kept.
func (c *controller) letGo() { c.state, c.next, c.heldUntil = free, 0, 0 }

// dismiss lets go because slowing down has not helped.
func (c *controller) dismiss() {
	c.evidence.dismiss()
	c.letGo()
}

// slowed reports whether the controller was holding attempts back when this one was sent,
// and still is.
func (c *controller) slowed(t ticket) bool { return c.state != free && t.sent > c.slowedAt }

// accepted takes in the answer to an attempt that the limit let through.
func (c *controller) accepted(t ticket, now clock.Instant) {
	c.answerTime, c.misses = smooth(c.answerTime, now.Sub(t.sent)), max(0, c.misses-1.0/calmRequests)
	c.evidence.served(c.slowed(t), t.forced)
	c.reopened = c.reopened || c.slowed(t)
	if c.state == capped && !c.capExplains() {
		c.pace()
	}
	if c.refusingSince == 0 || t.sent < c.refusingSince {
		return
	}
	c.refusingSince, c.toldUntil, c.heldUntil = 0, 0, 0
	if c.evidence.credit < 0 {
		c.dismiss()
	} else if c.meter.incident(now) {
		c.ramp()
	}
}

// refused takes in a refusal, and the delay that it asked for, if any.
func (c *controller) refused(t ticket, throttled bool, delay time.Duration, now clock.Instant) {
	slowed := c.slowed(t)
	if c.refusingSince == 0 && t.sent > c.meter.last().to { // it was sent after the last spell
		c.refusingSince, c.refusedRate = now, 0
		if c.state == paced {
			c.refusedRate = c.level()
		}
	}
	c.throttles, c.cost, c.lastRefused, c.refusalTime = throttled, delay, now, smooth(c.refusalTime, now.Sub(t.sent))
	c.meter.refused(t.sent, now)
	c.evidence.refused(slowed, t.forced, throttled)
	if c.evidence.credit < 0 && !throttled { // a 429 has until the next success to prove a run
		c.dismiss()
	}
	if c.state == free {
		if !c.evidence.opensTrial(throttled) {
			return
		}
		c.state, c.slowedAt = capped, now
	}
	if c.state == capped {
		if slowed && float64(c.inFlight) < c.base {
			c.misses++
		}
		if c.inFlight > 0 && c.capExplains() { // those that are still in flight filled the server
			c.base, c.climbed, c.lastSent = float64(c.inFlight), 0, now
			c.calm = calmRequests * max(c.answerTime, roundTrips*c.refusalTime).Seconds() / c.base
			return
		}
	}
	c.pace()
	c.next = now.Add(min(c.gap()*3/2, longestProbe))
	if !slowed { // the rest of the first wave is still to come back, and will change the measure
		c.next = max(c.next, now.Add(c.refusalTime))
	}
	if c.shut() {
		c.block(delay, now)
	}
}

// capExplains reports whether the refusals could be for having too many in flight.
func (c *controller) capExplains() bool {
	return (c.answerTime == 0 || c.answerTime >= roundTrips*c.refusalTime) && c.misses < convincing
}

// shut reports whether the server is refusing even slowed attempts, and not by chance.
func (c *controller) shut() bool {
	return c.refusingSince != 0 && c.meter.last().repeated && !c.evidence.onTrial(c.throttles)
}

// patience returns how long the server may refuse everything and still be a limit.
func (c *controller) patience() time.Duration {
	switch {
	case c.reopened: // other clients may be taking all of it
		return 4 * time.Minute
	case c.meter.last().accepted > 0: // a sliding window that counts refusals stays shut through the next
		return 2 * time.Minute
	}
	return longestWindow
}

// block sets when to probe a server that is shut.
func (c *controller) block(delay time.Duration, now clock.Instant) {
	blockedFor := now.Sub(c.meter.last().from).Seconds()
	gap := clock.Seconds(min(gapShare*blockedFor, math.Sqrt(probeCost*blockedFor/c.base)))
	c.state, c.next = blocked, max(c.next, now.Add(min(gap, longestProbe)))
	if delay == 0 || !c.throttles {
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
