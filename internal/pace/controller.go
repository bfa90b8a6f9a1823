package pace

import (
	"cmp"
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

	refusalTime, answerTime time.Duration // how long a refusal, and any other answer, takes to come back
	delay                   time.Duration // that the latest refusal asked for
	throttles               bool          // the latest refusal was Throttled, and not merely Busy
	reopened                bool          // an attempt has been served since the first trial, so the refusals are known to end

	slowedAt, lastSent, next clock.Instant // next is the earliest for another attempt

	// The level is a rate, or when capped a number in flight. It climbs from base.
	base    float64
	calm    float64 // the length of the calm period, in seconds
	climbed float64 // the turns that have passed since base was set
	misses  float64 // refusals that the cap should have prevented; they fade with successes

	refusingSince, lastRefused clock.Instant // the first refusal since the last success, or zero; and the latest
	toldUntil, toldAt          clock.Instant // when the server says that it will accept again, and when it first said so
	heldUntil                  clock.Instant // toldUntil, once it is believed
}

const (
	// A rate starts this far under its base, and is back at it after a calm period. It is a
	// tenth higher after two, and twice as high after four.
	margin = 0.015
	// A measure earns a calm this many times as long as the run of successes that led to it.
	// So one that rests on little, as under random refusals, is soon left behind.
	calmGrowth = 3
	// Successes earn no longer a calm than this. Its one refusal then costs about 1%.
	calmRequests = 55
	// A calm period lasts this many times as long as the longest recent spell of refusals. It
	// then outlasts a window, which shows only at its end whether a rate is too high.
	calmSpells = 1.5
	// A cap climbs in whole steps, each far bigger than margin, so its calm is this much longer.
	capCalms = 3
	// After a refusal, the next attempt waits this many gaps. A probe waits this many times as
	// long as the server has been shut.
	pauseGaps = 1.5
	// probeCost is how many requests' time a probe is worth. It shortens the gaps at a
	// fast server, where finding the end of a window late would waste much.
	probeCost = 8
	// An attempt that has not been refused after this many times refusalTime was accepted.
	// If answers take longer than that, it is worth trying a cap.
	roundTrips = 3
	// Servers round their delays to whole seconds.
	rounding = time.Second
	// timerSlack is how late a timer may fire and have its lost time made up.
	timerSlack = 2 * time.Millisecond
)

// level returns the rate, or the cap. A rate climbs with the attempts that are sent, so the
// climb quickens as it grows. A cap climbs with time, since long polls may be all that fills it.
func (c *controller) level() float64 {
	if c.state == capped {
		return c.base + cube(max(0, c.lastSent.Sub(c.lastRefused).Seconds())/c.calm)
	}
	return c.base * (1 - margin + margin*cube(c.climbed/c.base/c.calm))
}

func cube(x float64) float64 { return x * x * x }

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

// opens returns the earliest instant for the next attempt, unless an event comes first. taken
// is how much of a cap is in use.
func (c *controller) opens(taken float64) clock.Instant {
	if c.state == capped { // the inverse of level
		return c.lastRefused.Add(clock.Seconds(c.calm * math.Cbrt(taken+1-c.base)))
	}
	return max(c.next, c.heldUntil)
}

// scheduled gives an attempt the next place in the pace. waited is whether it had to wait for that.
func (c *controller) scheduled(waited bool, now clock.Instant) {
	idle := now.Sub(max(c.lastSent, c.lastRefused))
	if c.refusingSince != 0 { // the callers may only have been backing off, or waiting out the delay with jitter
		idle -= 2 * max(c.delay, longestProbe)
	}
	// Turns that nobody wanted count as taken and accepted, in the free state too. Otherwise the
	// pause between two batches would pass for a low limit. Half a turn or less is only jitter.
	if unused := c.base*idle.Seconds() - 1; !waited && unused > 0.5 && c.state != capped {
		c.meter.served, c.climbed = c.meter.served+unused, c.climbed+unused
	}
	c.climbed++
	switch last := c.meter.last(); {
	case c.state == blocked: // if this probe is not refused in good time, the rest follow
		last.to = now - 1 // the spell may have lasted until just before this probe
		c.pace()
		c.next = now.Add(max(roundTrips*c.refusalTime, min(c.gap(), longestProbe)))
	case c.state == paced && !waited && c.level() > 2*c.base: // the limit is gone
		c.letGo()
	case c.state == paced:
		gap := c.gap()
		if last.repeated { // a server that was shut may have little room, so the attempts at most double in each round trip
			gap = max(gap, c.refusalTime/time.Duration(1+max(0, c.meter.accepted()-last.accepted)))
		}
		c.next = max(c.next, now.Add(-timerSlack)).Add(gap)
	}
}

// sent takes in an attempt that is leaving, whether it was scheduled or not.
// It returns the base for that attempt's ticket.
func (c *controller) sent(now clock.Instant) (base float64) {
	c.meter.inFlight, c.lastSent = c.meter.inFlight+1, now
	if c.state == free {
		return 0
	}
	return c.base
}

// pace starts a new climb from the rate that the meter reads.
func (c *controller) pace() {
	rate := c.meter.rate(c.refusalTime)
	if c.state == paced && !c.meter.last().repeated {
		// The meter reads the average of the last climb, much of which was under the limit. So
		// the next starts midway to the rate that was refused.
		rate = max(rate, math.Sqrt(rate*c.level()))
	}
	c.state, c.base, c.calm, c.climbed = paced, rate, c.calmFor(rate), 0
}

// calmFor returns how many seconds of calm a level has earned, if it sends attempts at this rate.
// A slow level must not long outlive its cause, so the calm is short while the trouble is new.
func (c *controller) calmFor(rate float64) float64 {
	run, age := c.meter.lastRun(), max(c.lastRefused.Sub(c.slowedAt), longestProbe/2)
	seconds := min(calmGrowth*run/rate, calmRequests/rate, age.Seconds())
	if c.throttles && run > convincing { // after a shorter run, the refusal may have been chance
		seconds = max(seconds, calmSpells*min(max(c.meter.longestSpell(), c.delay), age).Seconds())
	}
	return min(seconds, longestWindow.Seconds())
}

// ramp climbs in a few round trips, because what was measured may no longer hold. Unlike
// letGo it does not send every waiter at once, in case there is a limit after all.
func (c *controller) ramp() {
	if c.state != free {
		c.state, c.base, c.next, c.heldUntil = paced, max(c.meter.rate(c.refusalTime), 1/shortestProbe.Seconds()), 0, 0
		c.calm, c.climbed = c.refusalTime.Seconds()+0.5/c.base, 0
	}
}

// letGo stops holding attempts back. What was measured is kept.
func (c *controller) letGo() { c.state, c.next, c.heldUntil = free, 0, 0 }

// keepsTurn reports whether an attempt that was scheduled earlier still has its place. Only
// a rate sets places aside, and each refusal sets the rate anew.
func (c *controller) keepsTurn(t ticket) bool { return c.state >= paced && c.lastRefused <= t.sent }

// accepted takes in the answer to an attempt that the limit let through.
func (c *controller) accepted(t ticket, now clock.Instant) {
	c.answerTime, c.misses = smooth(c.answerTime, now.Sub(t.sent)), max(0, c.misses-1.0/calmRequests)
	c.meter.served++
	c.evidence.served(t.slowed(), t.forced)
	c.reopened = c.reopened || c.slowedAt != 0 && t.sent > c.slowedAt
	if c.state == capped && !c.capExplains() {
		c.pace()
	}
	if c.refusingSince == 0 || t.sent < c.refusingSince {
		return
	}
	c.refusingSince, c.toldUntil, c.heldUntil = 0, 0, 0
	if c.evidence.dismissed() {
		c.letGo()
	} else if outage := !c.throttles && now.Sub(c.meter.last().from) > busyGrace; outage || c.meter.incident(now) {
		c.ramp()
	} else if c.state == blocked { // an attempt that jumped the queue has shown what a probe would have
		c.state, c.next = paced, now
	}
}

// refused takes in a refusal, and the delay that it asked for, if any.
func (c *controller) refused(t ticket, kind Kind, delay time.Duration, now clock.Instant) {
	// Refusals begin with an attempt that was sent after the last spell. Time in which
	// nothing was sent does not count as part of them.
	if c.refusingSince == 0 && t.sent > c.meter.last().to || now.Sub(c.lastRefused) > longestWindow {
		c.refusingSince = now
	}
	c.throttles, c.delay, c.lastRefused, c.refusalTime = kind == Throttled, delay, now, smooth(c.refusalTime, now.Sub(t.sent))
	c.meter.refused(t.sent, now)
	c.evidence.refused(t.slowed(), t.forced, kind)
	if kind == Busy && c.evidence.dismissed() { // a 429 is judged at the next success, as this may be a shut window
		c.letGo()
	}
	if c.state == free && c.evidence.excess >= trials[kind].byChance {
		c.state, c.slowedAt, c.evidence.credit = capped, now, trials[kind].credit
	}
	if c.state == capped && c.meter.inFlight < t.base { // not c.base, which each refusal of a wave sets anew
		c.misses++
	}
	if c.state == capped && c.meter.inFlight > 0 && c.capExplains() { // those that are still in flight filled the server
		c.base, c.calm = c.meter.inFlight, c.calmFor(c.meter.inFlight/max(c.answerTime, c.refusalTime).Seconds()/capCalms)
	} else if c.state != free {
		c.pace()
		c.pause(t.slowed(), now)
	}
}

// capExplains reports whether the refusals could be for having too many in flight.
func (c *controller) capExplains() bool {
	return (c.answerTime == 0 || c.answerTime >= roundTrips*c.refusalTime) && c.misses < convincing
}

// shut reports whether the server is refusing even slowed attempts. It stays true during a probe.
func (c *controller) shut() bool { return c.refusingSince != 0 && c.meter.last().repeated }

// pause sets when the attempt after a refusal may go. At a server that is shut that is a
// probe, and the gaps between those grow with the time blocked so far.
func (c *controller) pause(slowed bool, now clock.Instant) {
	gap := pauseGaps / c.level()
	if !slowed { // the rest of the first wave is still to come back, and will change the measure
		gap = max(gap, c.refusalTime.Seconds())
	}
	blockedFor := now.Sub(c.meter.last().from).Seconds()
	if c.shut() {
		c.state, gap = blocked, max(gap, min(pauseGaps*blockedFor, math.Sqrt(probeCost*blockedFor/c.base)))
	}
	if !c.throttles && !c.reopened { // these 503s have only busyGrace in which to prove a limit
		gap = min(gap, probeShare*busyGrace.Seconds())
	}
	c.next = now.Add(min(clock.Seconds(gap), longestProbe))
	if c.delay == 0 || !c.throttles {
		return
	}
	// Many servers always ask for a whole window, however soon they will accept. So a
	// delay holds other calls only once a later refusal has named the same end.
	if end := now.Add(c.delay); end.Sub(c.toldUntil).Abs() > rounding {
		c.toldUntil, c.toldAt, c.heldUntil = end, now, 0
	} else if c.state == blocked && now.Sub(c.toldAt) > rounding {
		c.heldUntil = min(c.toldUntil, end)
	}
	// A probe goes when the server said, but less often as that keeps proving wrong: at a limiter that counts
	// refusals, a few clients that each came back on time would keep it shut.
	c.next = min(c.next, max(c.toldUntil, now.Add(clock.Seconds(2*probeShare*blockedFor))))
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

// smooth moves a mean a quarter of the way to a sample. It is never zero.
func smooth(mean, sample time.Duration) time.Duration {
	return max((3*cmp.Or(mean, sample)+sample)/4, time.Microsecond)
}
