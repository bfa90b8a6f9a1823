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
	reopened                bool          // an attempt has been served since the first trial, so the refusals are known to end
	shed                    bool          // a call has been turned away since lastSent

	slowedAt, lastSent, next clock.Instant // next is the earliest for another attempt

	// The level is a rate, or when capped a number in flight. It climbs from base.
	base        float64
	calm        float64       // the length of the calm period, in seconds
	climbed     time.Duration // for which attempts have waited since base was set
	refusedRate float64       // the level at which the latest refusals began
	closedFor   time.Duration // how long those lasted, if the state was blocked
	delay       time.Duration // that the last of them asked for
	misses      float64       // refusals that the cap should have prevented; they fade with successes

	refusingSince, lastRefused clock.Instant // the first refusal since the last success, or zero; and the latest
	toldUntil, toldAt          clock.Instant // when the server says that it will accept again, and when it first said so
	heldUntil                  clock.Instant // toldUntil, once it is believed
}

const (
	// The level starts this far under the measure, and is back at it after a calm period.
	// It is a fifth higher after three.
	margin = 0.02
	// Successes earn a calm period of at most this many requests. Its one climb then costs 1 or 2%.
	calmRequests = 50
	// A measure earns a calm this many times as long as the run of successes that led to
	// it. So one that rests on little, as under random refusals, is soon left behind.
	calmGrowth = 3
	// A calm period lasts at least this many times what the last refusal cost.
	calmCosts = 2
	// probeCost is how many requests' time a probe is worth. It shortens the gaps at a
	// fast server, where finding the end of a window late would waste much.
	probeCost = 12
	// An attempt that has not been refused after this many times refusalTime was accepted.
	// If answers take longer than that, it is worth trying a cap.
	roundTrips = 3
	// After patientCalms calm periods, a climb goes on as if each lasted hurriedCalm seconds.
	patientCalms, hurriedCalm = 3, 3
	// A cap climbs in whole steps, each far bigger than margin, so its calm is this much longer.
	capCalms = 3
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
	// By now the limit has probably been raised. Unless passing it shuts the server for
	// long, the rest of the climb takes seconds.
	if calms > patientCalms && c.closedFor < 2*rounding {
		calms += (calms - patientCalms) * max(0, c.calm/hurriedCalm-1)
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
	// A call that was turned away did not wait, but it shows that the level is holding work
	// back. Nobody was there to take its turn on time, so half of a late turn is made up.
	if c.shed {
		waited, slack = max(waited, 2*max(longestProbe, c.gap())), max(slack, c.gap()/2)
	}
	c.climbed += min(waited, now.Sub(c.lastSent))
	switch last := c.meter.last(); {
	case c.state == blocked: // if this probe is not refused in good time, the rest follow
		last.to = now - 1 // the spell may have lasted until just before this probe
		if c.throttles {
			c.closedFor = c.lastRefused.Sub(last.from)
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
	c.state, c.base = paced, c.meter.rate(c.refusalTime)
	if !c.meter.last().repeated {
		// The meter reads the average of the last climb, much of which was under the limit. So
		// the next starts midway to the rate that was refused, and at most twice as high.
		c.base *= min(max(1, math.Sqrt(c.refusedRate/c.base)), 2)
	}
	c.startClimb(c.base)
}

// startClimb begins a calm period, for a level that sends this many requests a second.
func (c *controller) startClimb(rate float64) {
	// A slow level must not long outlive its cause, so the calm is short while the trouble is new.
	run, longest := c.meter.lastRun(), max(c.lastRefused.Sub(c.slowedAt)*3/4, longestProbe/2)
	earned := min(min(calmGrowth*run, calmRequests)/rate, longest.Seconds())
	// The dearer a refusal is, the rarer it should be. That also makes the calm outlast a
	// window, which shows only at its end whether a rate is too high. But a measure that
	// rests on a short run earns no such trust.
	cost := c.refusalTime
	if run >= leastSample/3 {
		cost = max(cost, c.closedFor, min(c.delay, longest/4))
	}
	c.calm, c.climbed = min(max(earned, calmCosts*cost.Seconds()), longestWindow.Seconds()), 0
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
	c.reopened = c.reopened || c.slowedAt != 0 && t.sent > c.slowedAt
	if c.state == capped && !c.capExplains() {
		c.pace()
	}
	if c.refusingSince == 0 || t.sent < c.refusingSince {
		return
	}
	c.refusingSince, c.toldUntil, c.heldUntil = 0, 0, 0
	switch outage := !c.throttles && now.Sub(c.meter.last().from) > busyGrace; {
	case c.evidence.credit < 0:
		c.dismiss()
	case outage || c.meter.incident(now):
		c.ramp()
	case c.state == blocked:
		c.state, c.next = paced, now
	}
}

// refused takes in a refusal, and the delay that it asked for, if any.
func (c *controller) refused(t ticket, throttled bool, delay time.Duration, now clock.Instant) {
	slowed := c.slowed(t)
	// Refusals begin with an attempt that was sent after the last spell. Time in which
	// nothing was sent does not count as part of them.
	if c.refusingSince == 0 && t.sent > c.meter.last().to || now.Sub(c.lastRefused) > longestWindow {
		c.refusingSince, c.refusedRate = now, 0
		if c.state == paced {
			c.refusedRate = c.level()
		}
	}
	c.delay, c.closedFor = delay, 0
	c.throttles, c.lastRefused, c.refusalTime = throttled, now, smooth(c.refusalTime, now.Sub(t.sent))
	c.meter.refused(t.sent, now)
	c.evidence.refused(slowed, t.forced, throttled)
	if c.evidence.credit < 0 && !throttled { // a 429 is judged at the next success, as this may be a shut window
		c.dismiss()
	}
	if c.state == free {
		if !c.evidence.needsTrial(throttled) {
			return
		}
		c.evidence.startTrial(throttled)
		c.state, c.slowedAt = capped, now
	}
	if c.state == capped {
		if slowed && float64(c.inFlight) < c.base {
			c.misses++
		}
		if c.inFlight > 0 && c.capExplains() { // those that are still in flight filled the server
			c.base, c.lastSent = float64(c.inFlight), now
			c.startClimb(c.base / max(c.answerTime, c.refusalTime).Seconds() / capCalms)
			return
		}
	}
	c.pace()
	c.next = now.Add(min(2*c.gap(), longestProbe))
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

// block sets when to probe a server that is shut. The gaps grow with the time blocked so far.
func (c *controller) block(delay time.Duration, now clock.Instant) {
	blockedFor := now.Sub(c.meter.last().from).Seconds()
	gap := clock.Seconds(min(blockedFor, math.Sqrt(probeCost*blockedFor/c.base)))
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
