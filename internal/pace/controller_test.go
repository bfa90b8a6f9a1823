package pace

import (
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/retry/retry/internal/clock"
)

// A rig plays the clock and the server for a controller.
type rig struct {
	controller
	now clock.Instant

	servesIn, refusesIn time.Duration
	kind                Kind          // of the refusals
	delay               time.Duration // that they ask for
}

func newRig(kind Kind) *rig {
	return &rig{controller: controller{meter: *newMeter()}, now: at(0) + 1, servesIn: ms, refusesIn: ms, kind: kind}
}

func (r *rig) sleep(d time.Duration) { r.now = r.now.Add(d) }

// wait returns how long the next attempt has to wait.
func (r *rig) wait() time.Duration { return max(0, r.opens().Sub(r.now)) }

// turn sends an attempt as soon as the controller allows, and never at the same instant
// as the event before.
func (r *rig) turn() ticket {
	r.sleep(1)
	waited := r.wait()
	r.sleep(waited)
	r.scheduled(waited, r.now)
	return r.sent(false, r.now)
}

// burst sends attempts together, without asking.
func (r *rig) burst(n int) (tickets []ticket) {
	r.sleep(1)
	for range n {
		tickets = append(tickets, r.sent(false, r.now))
	}
	return tickets
}

func (r *rig) serve(tickets ...ticket) {
	for _, t := range tickets {
		r.now = max(r.now, t.sent.Add(r.servesIn))
		r.inFlight--
		r.accepted(t, r.now)
	}
}

func (r *rig) refuse(tickets ...ticket) {
	for _, t := range tickets {
		r.now = max(r.now, t.sent.Add(r.refusesIn))
		r.inFlight--
		r.refused(t, r.kind, r.delay, r.now)
	}
}

func (r *rig) serveTurns(n int) {
	for range n {
		r.serve(r.turn())
	}
}

// refuseFor refuses every attempt for at least this long.
func (r *rig) refuseFor(d time.Duration) {
	for end := r.now.Add(d); r.now < end; {
		r.refuse(r.turn())
	}
}

// refuseEvery refuses the last of every so many attempts while the pace lasts, and
// returns how many it refused.
func (r *rig) refuseEvery(every, most int) (n int) {
	for ; n < most && r.slowing(); n++ {
		r.serveTurns(every - 1)
		r.refuse(r.turn())
	}
	return n
}

// limited returns a rig whose server accepted this many a second for ten seconds, and
// then refused a wave of twenty.
func limited(kind Kind, rate int) *rig {
	r := newRig(kind)
	r.serve(r.burst(10 * rate)...)
	r.now = at(10)
	r.refuse(r.burst(20)...)
	return r
}

// settled returns a rig that has measured a limit of ten a second twice, and is refusing no more.
func settled(kind Kind) *rig {
	r := limited(kind, 10)
	r.serveTurns(17)
	r.meter.accepted = math.Round(r.meter.last().accepted + 10*r.now.Sub(r.meter.last().to).Seconds())
	r.refuse(r.burst(1)...)
	r.serveTurns(1)
	return r
}

// full returns a rig whose server answers in a second, and has refused all but five of a
// wave of 25. It also returns the five, which are still in flight.
func full() (*rig, []ticket) {
	r := newRig(Throttled)
	r.servesIn = time.Second
	wave := r.burst(25)
	r.refuse(wave[5:]...)
	return r, wave[:5]
}

func TestNothingWaitsUntilEnoughAreRefused(t *testing.T) {
	for kind, enough := range map[Kind]int{Throttled: 3, Busy: 7} {
		r := newRig(kind)
		r.serveTurns(50)
		r.refuse(r.burst(enough - 1)...)
		equal(t, "gap", r.gap(), 0)
		equal(t, "wait", r.wait(), 0)
		r.refuse(r.burst(1)...)
		equal(t, "slowing", r.slowing(), true)
	}
}

func TestScatteredRefusalsSlowNothing(t *testing.T) {
	r := newRig(Throttled)
	for range 20 {
		r.serveTurns(24)
		r.refuse(r.turn())
		equal(t, "state", r.state, free)
	}
}

func TestPaceStartsJustUnderWhatWasAccepted(t *testing.T) {
	r := limited(Throttled, 10)
	near(t, "rate", r.level(), 10*(1-margin))
	near(t, "first wait", r.wait(), r.gap())
	r.turn()
	near(t, "second wait", r.wait(), r.gap())
}

func TestLevelClimbsEverFasterButStaysFinite(t *testing.T) {
	for calms, want := range map[float64]float64{1: 10, 3: 13.5, 5: 127, 1e6: 10 * math.MaxFloat32} {
		r := settled(Throttled)
		r.base, r.climbed = 10, 0
		r.climbed = clock.Seconds(calms * r.calm())
		near(t, "level", r.level(), want)
	}
}

func TestCalmPeriod(t *testing.T) {
	for name, tc := range map[string]struct {
		controller
		seconds float64
	}{
		"the measures agree":     {controller{state: paced, base: 10, previousBase: 12}, calmRequests / 10.0},
		"the measure fell":       {controller{state: paced, base: 10, previousBase: 15}, 0.4},
		"the measure rose":       {controller{state: paced, base: 10, previousBase: 7}, 0.4},
		"slow round trips":       {controller{state: paced, base: 10, refusalTime: time.Second}, 4},
		"a window":               {controller{state: paced, base: 10, closedFor: time.Minute}, 60},
		"a confirmed window":     {controller{state: paced, base: 10, previousBase: 10, closedFor: time.Minute}, 240},
		"easing":                 {controller{state: easing, base: 10, refusalTime: 50 * ms}, 0.1},
		"a cap":                  {controller{state: capped, base: 2, answerTime: time.Second, refusalTime: ms}, 2},
		"a cap before an answer": {controller{state: capped, base: 1, previousBase: 1, refusalTime: time.Second}, calmRequests},
	} {
		tc.meter, tc.lastRefused = meter{spells: []spell{{}, {accepted: 100}}}, clock.Instant(time.Hour)
		near(t, name, tc.calm(), tc.seconds)
	}
}

func TestCalmIsEarned(t *testing.T) {
	for name, tc := range map[string]struct {
		acceptedBeforeSpells []float64
		refusedFor           time.Duration
		closedFor            time.Duration
		seconds              float64
	}{
		"by a limit that has lasted":    {[]float64{0, 100, 200}, time.Hour, 0, calmRequests},
		"half of a short while":         {[]float64{0, 100, 200}, 30 * time.Second, 0, 15},
		"a few seconds at once":         {[]float64{0, 100, 200}, 0, 0, 4},
		"little by refusals at random":  {[]float64{0, 100, 102, 103}, time.Hour, time.Minute, 2},
		"by one long run among shorter": {[]float64{0, 100, 120, 121}, time.Hour, 0, calmRequests},
	} {
		c := controller{state: paced, base: 1, previousBase: 1, lastRefused: clock.Instant(tc.refusedFor), closedFor: tc.closedFor}
		for _, accepted := range tc.acceptedBeforeSpells {
			c.meter.spells = append(c.meter.spells, spell{accepted: accepted})
		}
		near(t, name, c.calm(), tc.seconds)
	}
}

func TestShortRunsOnlyShortenTheCalmAndOnlyOfARate(t *testing.T) {
	c := controller{state: paced, base: 10, meter: meter{spells: []spell{{}, {accepted: shortestCalm + 2}}}}
	near(t, "a rate that is not confirmed", c.calm(), shortestCalm/10.0)
	c.state, c.previousBase, c.answerTime = capped, 10, 100*ms
	near(t, "a cap", c.calm(), calmRequests/100.0)
}

func TestLevelClimbsOnlyWhileAttemptsWait(t *testing.T) {
	r := limited(Throttled, 10)
	r.serveTurns(1)
	before := r.level()
	for range 20 {
		r.sleep(time.Second)
		r.serveTurns(1)
	}
	equal(t, "level after idling", r.level(), before)
	r.serveTurns(8)
	equal(t, "higher after waiting", r.level() > 1.05*before, true)
}

func TestWaitsThatOverlapCountOnce(t *testing.T) {
	r := settled(Throttled)
	before := r.climbed
	r.scheduled(time.Minute, r.lastSent.Add(100*ms))
	equal(t, "climbed", r.climbed-before, 100*ms)
}

func TestShedCallCountsAsWaitingAndKeepsItsTurn(t *testing.T) {
	for _, waited := range []time.Duration{0, 500 * ms} {
		r := settled(Throttled)
		before := r.climbed
		r.sleep(time.Second)
		r.shed = true
		r.scheduled(waited, r.now)
		near(t, "climbed", r.climbed-before, r.now.Sub(r.lastSent))
		near(t, "wait", r.wait(), r.gap()/2)
	}
}

func TestShedCallDoesNotMakeALongPauseCountAsWaiting(t *testing.T) {
	for waited, want := range map[time.Duration]time.Duration{0: 2 * longestProbe, time.Minute: time.Minute} {
		r := settled(Throttled)
		before := r.climbed
		r.sleep(2 * time.Minute)
		r.shed = true
		r.scheduled(waited, r.now)
		equal(t, "climbed", r.climbed-before, want)
	}
}

func TestOnlyALateTimerIsMadeUpFor(t *testing.T) {
	for late, madeUp := range map[time.Duration]time.Duration{ms: ms, 500 * ms: timerSlack} {
		r := settled(Throttled)
		r.now = r.opens().Add(late)
		r.scheduled(0, r.now)
		equal(t, "made up", r.gap()-r.wait(), madeUp)
	}
}

func TestLateTimerIsMadeUpForAfterAShedCallToo(t *testing.T) {
	r := limited(Throttled, 10000)
	r.sleep(10 * ms)
	r.shed = true
	r.scheduled(0, r.now)
	near(t, "made up", r.now.Sub(r.opens())+r.gap(), timerSlack)
}

func TestLateRefusalFromTheFirstWaveStartsNothingAnew(t *testing.T) {
	r := newRig(Throttled)
	r.serveTurns(100)
	r.sleep(time.Second)
	wave := r.burst(21)
	r.refuse(wave[1:]...)
	r.serveTurns(1)
	r.refuse(wave[0])
	equal(t, "refusing since", r.refusingSince, 0)
	equal(t, "credit", r.evidence.credit, maxCredit)
}

func TestRateThatWasEasingLiftsNothing(t *testing.T) {
	r := settled(Throttled)
	r.serveTurns(20)
	r.ease()
	r.base = 1000
	r.refuse(r.burst(3)...)
	equal(t, "rate", r.base, r.meter.rate(r.refusalTime))
}

func Test503sOnTrialDoNotBlock(t *testing.T) {
	r := settled(Busy)
	r.refuse(r.turn())
	r.evidence.credit = convincing
	r.refuse(r.turn())
	equal(t, "state", r.state, blocked)
	r.evidence.credit = 1
	r.refuse(r.turn())
	equal(t, "state on trial", r.state, paced)
}

func TestPauseAfterARefusalCountsAsRefusing(t *testing.T) {
	for name, tc := range map[string]struct {
		servedFirst int
		pause       time.Duration
		rate        float64
	}{
		"a long pause":          {0, 10 * time.Second, 5},
		"a short one":           {0, time.Second, 10},
		"one after an accepted": {1, 10 * time.Second, 10},
	} {
		r := limited(Throttled, 10)
		r.serveTurns(tc.servedFirst)
		r.sleep(tc.pause)
		r.turn()
		near(t, name, r.base, tc.rate)
	}
}

func TestMeasureIsNoLongerConfirmedAfterALongIdle(t *testing.T) {
	r := settled(Throttled)
	r.sleep(3 * longestWindow)
	waitedLong := r.controller
	waitedLong.scheduled(3*longestWindow, r.now)
	equal(t, "confirmed after a long wait", waitedLong.confirmed(), true)
	r.turn()
	equal(t, "confirmed after a long idle", r.confirmed(), false)
}

func TestNextClimbStartsALittleAboveTheAverageOfTheLast(t *testing.T) {
	lift := func(timesAverage float64, refusals int) float64 {
		r := settled(Throttled)
		r.serveTurns(20)
		average := 20 / r.now.Sub(r.meter.last().to).Seconds()
		r.base, r.climbed = timesAverage*average/(1-margin), 0
		for range refusals {
			r.refuse(r.burst(1)...)
		}
		return r.base / r.meter.rate(r.refusalTime)
	}
	near(t, "refused under the average", lift(0.5, 1), 1)
	near(t, "a little over", lift(1.16, 1), 1.035)
	near(t, "far over", lift(10, 1), maxLift)
	near(t, "far over, and then refused again", lift(10, 2), 1)
}

func TestGapAfterARefusalIsAtMostTheLongestProbe(t *testing.T) {
	r := newRig(Throttled)
	r.sleep(time.Minute)
	r.refuse(r.burst(3)...)
	equal(t, "wait", r.wait(), longestProbe)
	r.refuse(r.turn())
	r.turn()
	equal(t, "wait after a probe", r.wait(), longestProbe)
}

func TestRefusalOfASlowedAttemptBlocksUntilOneIsServed(t *testing.T) {
	r := limited(Throttled, 10)
	earlier := r.sent(false, r.now.Add(-ms))
	r.refuseFor(5 * time.Second)
	r.serve(earlier)
	equal(t, "state after an old success", r.state, blocked)
	r.serve(r.burst(1)...)
	equal(t, "state", r.state, paced)
	equal(t, "wait", r.wait(), 0)
}

func TestProbeHoldsTheRestForTwoRoundTripsOrAGap(t *testing.T) {
	for _, refusesIn := range []time.Duration{ms, time.Second} {
		r := limited(Throttled, 10)
		r.refusesIn = refusesIn
		r.refuseFor(10 * time.Second)
		r.turn()
		near(t, "wait", r.wait(), max(2*r.refusalTime, r.gap()))
	}
}

func TestWindowIsMeasuredToItsEndAndOutlastedByTheCalm(t *testing.T) {
	for kind, long := range map[Kind]bool{Throttled: true, Busy: false} {
		r := limited(kind, 1000)
		r.serveTurns(leastSample)
		r.evidence.credit = maxCredit
		r.refuseFor(10 * time.Second)
		r.serveTurns(1)
		near(t, "rate", r.base, 10000/r.now.Sub(at(0)).Seconds())
		equal(t, "the calm is long", r.calm() >= 10, long)
	}
}

func TestGapsBetweenProbes(t *testing.T) {
	for name, tc := range map[string]struct {
		kind                    Kind
		rate                    float64
		blockedFor, delay, want time.Duration
	}{
		"at first":                     {Throttled, 1, 10 * ms, 0, 30 * ms},
		"soon":                         {Throttled, 1, 200 * ms, 0, shortestProbe},
		"later":                        {Throttled, 1, 5 * time.Second, 0, 3 * time.Second},
		"at a fast server":             {Throttled, 100, 5 * time.Second, 0, time.Second},
		"much later":                   {Throttled, 1, time.Hour, 0, longestProbe},
		"in what may be an outage":     {Busy, 1, time.Hour, 0, busyGrace / 4},
		"early in an outage":           {Busy, 1, 200 * ms, time.Minute, shortestProbe},
		"when told to wait long":       {Throttled, 1, 10 * ms, time.Minute, rounding},
		"later, when told so":          {Throttled, 1, 5 * time.Second, time.Minute, 3 * time.Second},
		"when told of an earlier time": {Throttled, 1, time.Hour, time.Second, time.Second},
	} {
		c := controller{base: tc.rate, throttles: tc.kind == Throttled, meter: meter{spells: []spell{{from: at(0)}}}}
		now := at(0).Add(tc.blockedFor)
		c.block(tc.delay, now)
		near(t, name, c.opens().Sub(now), tc.want)
	}
}

func TestProbesAreNoFasterThanThePace(t *testing.T) {
	for _, kind := range []Kind{Throttled, Busy} {
		r := limited(kind, 1)
		r.evidence.credit = maxCredit
		r.refuse(r.burst(1)...)
		equal(t, "state", r.state, blocked)
		near(t, "wait", r.wait(), r.gap())
	}
}

// held returns a rig whose server has been saying for five seconds that it will accept at(70).
func held() *rig {
	r := limited(Throttled, 10)
	for r.opens() < at(15) {
		probe := r.turn()
		r.delay = at(70).Sub(r.now) - r.refusesIn
		r.refuse(probe)
	}
	return r
}

func TestDelayHoldsOthersOnceItsEndHasBeenNamedAgainLater(t *testing.T) {
	r := held()
	equal(t, "opens", r.opens(), at(70))
	equal(t, "probes went on for two seconds", r.now > at(12), true)
	for _, tc := range []struct{ named, want float64 }{{70.5, 70}, {69.5, 69.5}} {
		r.delay = at(tc.named).Sub(r.now)
		r.refuse(r.burst(1)...)
		equal(t, "opens", r.opens().Sub(at(tc.want)).Round(10*ms), 0)
	}
	r.serve(r.burst(1)...)
	equal(t, "wait after a success", r.wait(), 0)
}

func TestDelayThatNeverShortensHoldsNoOne(t *testing.T) {
	r := limited(Throttled, 10)
	r.delay = time.Minute
	r.refuseFor(30 * time.Second)
	equal(t, "waits only for a probe", r.wait() <= longestProbe, true)
}

func TestLongestRefusalIsRememberedUpToAWindow(t *testing.T) {
	r := limited(Throttled, 10)
	for _, tc := range []struct{ lasts, want time.Duration }{{20 * time.Second, 20 * time.Second}, {time.Second, 20 * time.Second}, {time.Hour, longestWindow}} {
		r.refuse(r.burst(1)...)
		r.sleep(tc.lasts)
		r.serve(r.burst(1)...)
		near(t, "longest refusal", r.longestRefusal, tc.want)
	}
}

func TestRefusalsThatMeasuredNothingEndInEasing(t *testing.T) {
	fromTheStart := newRig(Throttled)
	fromTheStart.refuseFor(5 * time.Second)
	fromTheStart.serveTurns(1)
	equal(t, "from the start", fromTheStart.state, easing)
	near(t, "rate", fromTheStart.base, 4)

	long := limited(Throttled, 1000)
	long.refuseFor(2 * longestWindow)
	long.serveTurns(1)
	equal(t, "longer than any window", long.state, easing)
	near(t, "rate", long.base, long.meter.rate(ms))

	once := newRig(Throttled)
	once.refuse(once.turn())
	once.serveTurns(1)
	equal(t, "never slowed", once.base, 0)
}

func TestEasingStartsFromTheMeasure(t *testing.T) {
	r := limited(Throttled, 10)
	r.serveTurns(15)
	r.ease()
	near(t, "rate", r.level(), 10*(1-margin))
}

func TestEasingPacesUntilNobodyWaits(t *testing.T) {
	r := held()
	r.ease()
	equal(t, "first wait", r.wait(), 0)
	r.scheduled(ms, r.now)
	equal(t, "the second waits", r.wait() > 0, true)
	r.sleep(time.Second)
	r.turn()
	equal(t, "state", r.state, free)
	r.ease()
	equal(t, "state after easing again", r.state, free)
}

func TestRefusalsThatSlowingDoesNotCureAreNoise(t *testing.T) {
	noisy := func(kind Kind) *rig {
		r := newRig(kind)
		for !r.slowing() {
			r.serveTurns(3)
			r.refuse(r.turn())
		}
		return r
	}
	throttled, busy := noisy(Throttled), noisy(Busy)
	equal(t, "429s before letting go", throttled.refuseEvery(4, 99), 8)
	equal(t, "503s before letting go", busy.refuseEvery(4, 99), 1)
	equal(t, "noise is remembered", throttled.evidence.noise > 0.1, true)
}

func TestOnlyA503IsDismissedBeforeASuccess(t *testing.T) {
	for kind, want := range map[Kind]state{Throttled: paced, Busy: easing} {
		r := settled(kind)
		r.evidence.credit = 0
		r.refuse(r.turn())
		equal(t, "state", r.state, want)
	}
}

func TestWhatCountsAgainstThePace(t *testing.T) {
	cost := func(r *rig, tickets ...ticket) float64 {
		before := r.evidence.credit
		r.refuse(tickets...)
		return before - r.evidence.credit
	}
	r := settled(Throttled)
	near(t, "a run of two", cost(r, r.burst(2)...), 1)
	r = settled(Busy)
	r.evidence.credit = 1.9
	equal(t, "a run of two 503s on trial ends it", cost(r, r.burst(2)...) > 1, true)
	r = settled(Throttled)
	equal(t, "a forced attempt", cost(r, r.sent(true, r.now)), 0)
	r = limited(Throttled, 10)
	r.evidence.run = 0
	r.evidence.credit = 3
	equal(t, "one sent within a round trip of slowing", cost(r, r.burst(1)...), 0)
}

func TestOnlySlowedSuccessesCountForThePace(t *testing.T) {
	r := limited(Busy, 10)
	r.evidence.credit = 1
	r.serve(r.sent(false, r.slowedAt))
	r.sleep(ms)
	r.serve(r.sent(true, r.now))
	equal(t, "credit", r.evidence.credit, 1)
	r.serveTurns(1)
	equal(t, "more credit", r.evidence.credit > 1, true)
}

func TestLongRunOfRefusalsIsNoNoise(t *testing.T) {
	equal(t, "credit after a long run", limited(Busy, 10).evidence.credit, maxCredit)
	r := newRig(Busy)
	r.refuse(r.burst(7)...)
	equal(t, "after a short one", r.evidence.credit, 1)
	r = newRig(Throttled)
	r.refuse(r.burst(3)...)
	equal(t, "after a short one of 429s", r.evidence.credit, maxCredit*3/4)
}

func TestPaceIsDoubtfulUnlessManyAndALargeShareWereRefused(t *testing.T) {
	for name, tc := range map[string]struct {
		controller
		want bool
	}{
		"free":                     {controller{}, false},
		"easing":                   {controller{state: easing}, true},
		"few":                      {controller{state: paced, throttles: true, evidence: evidence{fast: tally{7, 0}}}, true},
		"a small share":            {controller{state: paced, throttles: true, evidence: evidence{fast: tally{15, 85}}}, true},
		"a third":                  {controller{state: paced, throttles: true, evidence: evidence{fast: tally{33, 67}}}, false},
		"a third, 503s on trial":   {controller{state: paced, evidence: evidence{fast: tally{33, 67}}}, true},
		"a third, 503s with proof": {controller{state: paced, evidence: evidence{fast: tally{33, 67}, credit: convincing}}, false},
	} {
		equal(t, name, tc.doubtful(), tc.want)
	}
}

func TestRateThatSinksUnderItsPeakIsTestedByGoingFaster(t *testing.T) {
	for name, tc := range map[string]struct {
		change   func(*rig)
		refusals int
		want     state
	}{
		"a lone refusal":             {func(*rig) {}, 1, easing},
		"a spell of refusals":        {func(*rig) {}, 2, paced},
		"the peak was not confirmed": {func(r *rig) { r.previousBase = 0 }, 1, paced},
		"few were accepted at it":    {func(r *rig) { r.meter.accepted -= 10 }, 1, paced},
	} {
		r := settled(Throttled)
		r.serveTurns(20)
		tc.change(r)
		r.sleep(5 * time.Second)
		for range tc.refusals {
			r.refuse(r.turn())
		}
		r.serveTurns(1)
		equal(t, name, r.state, tc.want)
	}
}

func TestPeakIsTheHighestConfirmedRate(t *testing.T) {
	r := settled(Throttled)
	r.peak = 12
	r.serveTurns(20)
	r.refuse(r.turn())
	r.serveTurns(1)
	equal(t, "peak", r.peak, 12)
	equal(t, "state near the peak", r.state, paced)
}

func TestCapIsWhatStaysInFlightAfterTheFirstWave(t *testing.T) {
	r, five := full()
	equal(t, "cap", r.level(), 5)
	r.serve(five...)
	equal(t, "state", r.state, capped)
	near(t, "gap", r.gap(), 200*ms)
	r.burst(4)
	equal(t, "wait with four in flight", r.wait(), 0)
	r.burst(1)
	near(t, "wait before trying a sixth", r.wait(), clock.Seconds(r.calm()))
}

func TestCapRisesByOneAndFallsBackWhenThatIsRefused(t *testing.T) {
	r, five := full()
	r.serve(five...)
	r.burst(5)
	sixth, seventh := r.turn(), r.turn()
	near(t, "cap", r.level(), 7)
	credit := r.evidence.credit
	r.refuse(seventh)
	equal(t, "cap after a refusal", r.level(), 6)
	equal(t, "credit", r.evidence.credit, credit)
	r.refuse(sixth)
	equal(t, "cap after a refusal that is no news", r.level(), 6)
}

func TestRefusalsUnderTheCapLowerItAndThenEndIt(t *testing.T) {
	r, five := full()
	r.serve(five...)
	for _, want := range []float64{5, 4, 3} {
		r.refuse(r.turn())
		equal(t, "cap", r.level(), want)
	}
	r.refuse(r.turn())
	equal(t, "capped", r.state == capped, false)
}

func TestOneWaveLowersTheCapOnce(t *testing.T) {
	r, five := full()
	r.serve(five...)
	r.refuse(r.burst(3)...)
	equal(t, "cap after a wave under it", r.level(), 5)
	r.refuse(r.burst(9)[5:]...)
	equal(t, "cap after a wave over it", r.level(), 5)
	equal(t, "state", r.state, capped)
}

func TestNoCapExplainsQuickAnswers(t *testing.T) {
	r, five := full()
	r.servesIn = 2 * ms
	r.serve(five...)
	equal(t, "state", r.state, paced)
	near(t, "rate", r.base, 5/ms.Seconds())
}

func TestCapIsTriedAgainWhenRefusalsComeAtTheMostInFlight(t *testing.T) {
	for name, tc := range map[string]struct {
		servesIn        time.Duration
		refusedAt, runs int
		want            state
	}{
		"twice":                {time.Second, 4, 2, capped},
		"once":                 {time.Second, 4, 1, paced},
		"with fewer in flight": {time.Second, 2, 3, paced},
		"with quick answers":   {ms, 4, 3, paced},
	} {
		r := settled(Throttled)
		r.servesIn, r.streak, r.misses, r.evidence.credit = tc.servesIn, 0, capRatio+1, maxCredit
		for range tc.runs {
			served := r.burst(4)
			r.serve(served[3], served[0], served[1], served[2])
			wave := r.burst(tc.refusedAt + 1)
			r.refuse(wave[tc.refusedAt])
			r.inFlight = 0
		}
		equal(t, name, r.state, tc.want)
		equal(t, name+": the cap is four", r.level() == 4, tc.want == capped)
		r.refuse(r.burst(1)...)
		equal(t, name+": it survives one miss", r.level() == 4, tc.want == capped)
	}
}

func TestQuickAnswersLeaveTheMeasureConfirmedHoweverManyAreInFlight(t *testing.T) {
	r := settled(Throttled)
	r.serveTurns(20)
	r.streak = convincing
	r.refuse(r.turn())
	equal(t, "confirmed", r.confirmed(), true)
}

func TestCapThatIsRefusedAtTheSameNumberIsConfirmed(t *testing.T) {
	r, five := full()
	r.serve(five...)
	r.serveTurns(1)
	for range 3 {
		wave := r.burst(6)
		r.refuse(wave[5])
		equal(t, "confirmed", r.confirmed(), true)
		r.serve(wave[:5]...)
		for range 4 {
			r.serve(r.burst(5)...)
		}
	}
	equal(t, "a cap is no peak rate", r.peak, 0)
}

func TestCapIsNotChangedByAPauseOrByAnOldPeakRate(t *testing.T) {
	r, five := full()
	r.peak = 100
	r.serve(five...)
	r.sleep(time.Minute)
	r.serveTurns(1)
	equal(t, "state", r.state, capped)
	equal(t, "cap", r.level(), 5)
}

func TestSmoothingStartsAtTheFirstSampleAndIsNeverZero(t *testing.T) {
	equal(t, "first", smooth(0, 8*ms), 8*ms)
	equal(t, "second", smooth(8*ms, 4*ms), 7*ms)
	equal(t, "instant", smooth(0, 0), time.Microsecond)
}

func TestAnyEventsGiveAFinitePositiveGap(t *testing.T) {
	spans := []time.Duration{0, 0, 1, ms, 30 * ms, time.Second, time.Minute, time.Hour}
	for seed := range uint64(500) {
		random, r := rand.New(rand.NewPCG(seed, 0)), newRig(Throttled)
		span := func() time.Duration { return spans[random.Uint64N(1+seed%uint64(len(spans)))] }
		refusedShare := random.Float64()
		var flying []ticket
		for step := range 400 {
			r.servesIn, r.refusesIn, r.delay, r.kind = span(), span()/10, span(), Throttled-Kind(random.Uint64N(1+seed%2))
			switch event := random.IntN(20); {
			case event == 0:
				r.sleep(span())
				r.shed = true
			case event == 1 && seed%5 == 0:
				r.ease()
			case event < 4, event < 10 && r.wait() > time.Hour:
				flying = append(flying, r.sent(true, r.now))
			case event < 10:
				flying = append(flying, r.turn())
			case len(flying) > 0:
				i := random.IntN(len(flying))
				if random.Float64() < refusedShare {
					r.refuse(flying[i])
				} else {
					r.serve(flying[i])
				}
				flying = append(flying[:i], flying[i+1:]...)
			}
			sane := r.level() > 0 && r.level() < math.Inf(1) && r.gap() >= 0 && r.gap() < clock.Forever && r.opens() < clock.Never
			if r.state != free && !sane {
				t.Fatalf("seed %d, step %d: level %v, gap %v in %+v", seed, step, r.level(), r.gap(), r.controller)
			}
		}
	}
}
