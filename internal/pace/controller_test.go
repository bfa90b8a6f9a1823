package pace

import (
	"fmt"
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
	return &rig{meter: *newMeter(), now: at(0) + 1, servesIn: ms, refusesIn: ms, kind: kind}
}

func (r *rig) sleep(d time.Duration) { r.now = r.now.Add(d) }

// wait returns how long the next attempt has to wait.
func (r *rig) wait() time.Duration { return max(0, r.opens(r.meter.inFlight).Sub(r.now)) }

// send sends an attempt now, without asking.
func (r *rig) send() ticket {
	return ticket{sent: r.now, base: r.sent(r.now)}
}

// turn sends an attempt as soon as the controller allows, and never at the same instant
// as the event before.
func (r *rig) turn() ticket {
	r.sleep(1)
	waited := r.wait()
	r.sleep(waited)
	r.scheduled(waited > 0, r.now)
	return r.send()
}

// burst sends attempts together, without asking.
func (r *rig) burst(n int) (tickets []ticket) {
	r.sleep(1)
	for range n {
		tickets = append(tickets, r.send())
	}
	return tickets
}

func (r *rig) serve(tickets ...ticket) {
	for _, t := range tickets {
		r.now = max(r.now, t.sent.Add(r.servesIn))
		r.meter.inFlight--
		r.accepted(t, r.now)
	}
}

func (r *rig) refuse(tickets ...ticket) {
	for _, t := range tickets {
		r.now = max(r.now, t.sent.Add(r.refusesIn))
		r.meter.inFlight--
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
	for ; n < most && r.state != free; n++ {
		r.serveTurns(every - 1)
		r.refuse(r.turn())
	}
	return n
}

// limited returns a rig whose server accepted this many a second for ten seconds, and
// then refused a wave of twenty. It refused once at the start too, so this is no incident.
func limited(kind Kind, rate int) *rig {
	r := newRig(kind)
	r.refuse(r.burst(1)...)
	r.serve(r.burst(10 * rate)...)
	r.now = at(10)
	r.refuse(r.burst(20)...)
	return r
}

// settled returns a limited rig that has since been served for a few turns.
func settled(kind Kind) *rig {
	r := limited(kind, 10)
	r.serveTurns(leastSample)
	return r
}

// timeToRegain serves every attempt until the rate is back at its measure, and returns how
// long that took. It is the calm period.
func (r *rig) timeToRegain() time.Duration {
	measure := r.level() / (1 - margin)
	r.serveTurns(1)
	began := r.now
	for r.level() < measure {
		r.serveTurns(1)
	}
	return r.now.Sub(began)
}

// about allows an error of a quarter.
func about[T ~float64 | ~int64](t *testing.T, what string, got, want T) {
	t.Helper()
	if ratio := float64(got) / float64(want); !(ratio > 0.75 && ratio < 1.25) {
		t.Errorf("%s: got %v, want roughly %v", what, got, want)
	}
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
	for _, kind := range []Kind{Throttled, Busy} {
		r, enough := newRig(kind), int(trials[kind].byChance)
		r.serveTurns(50)
		r.refuse(r.burst(enough - 1)...)
		equal(t, "gap", r.gap(), 0)
		equal(t, "wait", r.wait(), 0)
		r.refuse(r.burst(2)...)
		equal(t, "waits", r.wait() > 0, true)
	}
	equal(t, "it takes more 503s", trials[Busy].byChance > trials[Throttled].byChance, true)
}

func TestPaceStartsJustUnderWhatWasAccepted(t *testing.T) {
	r := limited(Throttled, 10)
	near(t, "rate", r.level(), 10*(1-margin))
	equal(t, "the first wait is over a gap", r.wait() > r.gap(), true)
	r.turn()
	near(t, "second wait", r.wait(), r.gap())
}

func TestNothingIsSentUntilTheFirstWaveIsBack(t *testing.T) {
	r := newRig(Throttled)
	r.refusesIn = time.Second
	r.serve(r.burst(1000)...)
	r.refuse(r.burst(20)...)
	near(t, "wait after the first wave", r.wait(), time.Second)
	r.serveTurns(100)
	r.refuse(r.turn())
	equal(t, "a later refusal stops less", r.wait() < time.Second/2, true)
}

func TestPauseForTheFirstWaveIsNoShorterThanAGap(t *testing.T) {
	r := limited(Throttled, 1)
	equal(t, "waits a gap", r.wait() >= r.gap(), true)
}

func TestRateClimbsEverFaster(t *testing.T) {
	r := limited(Throttled, 10)
	var rise float64
	for range 5 {
		before := r.level()
		r.serveTurns(calmRequests)
		equal(t, "it rose by more than before", r.level()-before > rise, true)
		rise = r.level() - before
	}
}

// age makes the trouble older by this much.
func (r *rig) age(d time.Duration) { r.slowedAt = r.slowedAt.Add(-d) }

func TestCalmFollowsTheLastRunAndTheCostOfARefusal(t *testing.T) {
	const rate, gap, few = 10, 100 * ms, convincing
	for name, tc := range map[string]struct {
		run         int
		delay, want time.Duration
	}{
		"a short run":                 {leastSample / 2, 0, calmGrowth * leastSample / 2 * gap},
		"a long run":                  {calmRequests, 0, calmRequests * gap},
		"a dear refusal":              {calmRequests, 5 * time.Second, clock.Seconds(calmSpells * 5)},
		"a dear one after a few":      {few, 5 * time.Second, calmGrowth * few * gap},
		"one that asks for very long": {calmRequests, time.Hour, longestWindow},
	} {
		r := limited(Throttled, rate)
		r.age(time.Hour)
		r.serveTurns(tc.run)
		r.delay = tc.delay
		r.refuse(r.turn())
		about(t, name, r.timeToRegain(), tc.want)
	}
}

func TestCalmIsShortWhileTheTroubleIsNew(t *testing.T) {
	for delay, times := range map[time.Duration]float64{0: 1, time.Hour: calmSpells} {
		for _, age := range []time.Duration{0, 20 * time.Second} {
			r := limited(Throttled, 1)
			r.age(age)
			r.delay = delay
			r.refuse(ticket{sent: r.send().sent - 1}) // one more of the same wave
			near(t, "calm", r.calm, times*max(age, longestProbe/2).Seconds())
		}
	}
}

func TestWindowIsMeasuredToItsEndAndOutlastedByTheCalm(t *testing.T) {
	for kind, long := range map[Kind]bool{Throttled: true, Busy: false} {
		r := limited(kind, 100)
		r.serveTurns(leastSample)
		r.refuseFor(10 * time.Second)
		r.serveTurns(1)
		about(t, "rate", r.level(), 1000/r.now.Sub(at(0)).Seconds())
		equal(t, "the calm is long", r.timeToRegain() >= 10*time.Second, long)
	}
}

func TestCalmAfterAShortSpellStillCoversTheDelayAskedFor(t *testing.T) {
	r := settled(Throttled)
	r.age(time.Hour)
	r.delay = 5 * time.Second
	r.refuse(r.turn())
	r.refuse(r.turn())
	equal(t, "long enough", r.timeToRegain() > r.delay, true)
}

func TestPauseBetweenBatchesDoesNotPassForALowLimit(t *testing.T) {
	r := settled(Throttled)
	r.refuse(r.turn())
	before := r.level()
	r.serveTurns(leastSample)
	r.sleep(3 * time.Second)
	r.serveTurns(leastSample)
	r.refuse(r.turn())
	about(t, "rate", r.level(), before)
}

func TestRateClimbsThroughAPauseAsIfItsTurnsHadBeenTaken(t *testing.T) {
	idle, working := settled(Throttled), settled(Throttled)
	idle.sleep(2 * calmRequests * 100 * ms)
	idle.serveTurns(1)
	working.serveTurns(2 * calmRequests)
	near(t, "rate", idle.level(), working.level())
}

func TestOnlyTurnsThatNobodyWantedCountAsAccepted(t *testing.T) {
	refusing := settled(Throttled)
	refusing.refuse(refusing.turn())
	underACap, _ := full()
	underACap.refusingSince = 0
	for name, tc := range map[string]struct {
		*rig
		pause  time.Duration
		waited bool
		want   float64
	}{
		"a pause":          {settled(Throttled), time.Second, false, 9},
		"jitter":           {settled(Throttled), 140 * ms, false, 0},
		"a long wait":      {settled(Throttled), time.Second, true, 0},
		"after a refusal":  {refusing, time.Second, false, 0},
		"a cap is no rate": {underACap, time.Second, false, 0},
	} {
		before := tc.meter.accepted()
		tc.scheduled(tc.waited, tc.lastSent.Add(tc.pause))
		near(t, name, tc.meter.accepted()-before, tc.want)
	}
}

func TestPaceEndsOnceTheLimitIsGoneAndNobodyWaits(t *testing.T) {
	r := limited(Throttled, 10)
	for r.level() < 40 {
		r.serveTurns(1)
	}
	equal(t, "state while calls wait", r.state, paced)
	r.sleep(time.Second)
	r.serveTurns(1)
	equal(t, "state", r.state, free)
}

func TestOnlyALateTimerIsMadeUpFor(t *testing.T) {
	for late, madeUp := range map[time.Duration]time.Duration{ms: ms, 500 * ms: timerSlack} {
		r := settled(Throttled)
		r.now = r.opens(r.meter.inFlight).Add(late)
		r.scheduled(true, r.now)
		equal(t, "made up", r.gap()-r.wait(), madeUp)
	}
}

func TestLateRefusalFromTheFirstWaveDoesNotCountAsRefusingAgain(t *testing.T) {
	r := newRig(Throttled)
	r.serveTurns(100)
	r.sleep(time.Second)
	wave := r.burst(21)
	r.refuse(wave[1:]...)
	r.serveTurns(1)
	r.refuse(wave[0])
	equal(t, "refusing", r.refusingSince != 0, false)
}

func TestNextClimbStartsBetweenTheAverageAndTheEndOfTheLast(t *testing.T) {
	r := limited(Throttled, 10)
	for r.level() < 20 {
		r.serveTurns(1)
	}
	end := r.level()
	r.refuse(r.turn())
	average := r.meter.rate(ms)
	equal(t, "between", r.level() > average && r.level() < end, true)
	r.refuse(r.turn())
	equal(t, "under the average if that is refused too", r.level() < average, true)
}

func TestRateThatWasExceededIsNotPulledDownToThePace(t *testing.T) {
	r := settled(Throttled)
	r.serve(r.burst(100)...)
	r.refuse(r.turn())
	near(t, "rate", r.level(), r.meter.rate(ms)*(1-margin))
}

func TestLimitThatReturnsIsMeasuredAfresh(t *testing.T) {
	r := limited(Throttled, 1000)
	r.serveTurns(leastSample)
	r.refuse(r.turn())
	r.serveTurns(1)
	r.letGo()
	r.sleep(10 * time.Second)
	r.serve(r.burst(100)...)
	r.refuse(r.burst(20)...)
	near(t, "rate", r.level(), 10*(1-margin))
}

func TestNoGapAfterARefusalIsOverTheLongestProbe(t *testing.T) {
	r := newRig(Throttled)
	r.sleep(time.Minute)
	r.refuse(r.burst(20)...)
	equal(t, "wait", r.wait(), longestProbe)
	r.refuseFor(time.Hour)
	equal(t, "wait for a probe", r.wait(), longestProbe)
	r.turn()
	equal(t, "wait after a probe", r.wait(), longestProbe)
}

func TestSuccessFromBeforeTheRefusalsDoesNotEndThem(t *testing.T) {
	r := settled(Throttled)
	earlier := r.turn()
	r.refuseFor(5 * time.Second)
	r.serve(earlier)
	equal(t, "shut after an old success", r.shut(), true)
	r.serveTurns(1)
	equal(t, "shut after a new one", r.shut(), false)
}

func TestProbeHoldsTheRestUntilItCouldHaveBeenRefused(t *testing.T) {
	for _, refusesIn := range []time.Duration{ms, time.Second} {
		r := limited(Throttled, 10)
		r.refusesIn = refusesIn
		r.refuseFor(10 * time.Second)
		r.turn()
		near(t, "wait", r.wait(), max(roundTrips*r.refusalTime, r.gap()))
	}
}

func TestProbesSpreadOutButLessAtAFastServer(t *testing.T) {
	wait := func(rate int, blockedFor time.Duration) time.Duration {
		r := limited(Throttled, rate)
		r.refuse(r.burst(1)...)
		r.sleep(blockedFor)
		r.refuse(r.burst(1)...)
		return r.wait()
	}
	about(t, "soon", wait(10, 200*ms), clock.Seconds(pauseGaps*0.2))
	equal(t, "longer later", wait(10, 5*time.Second) > wait(10, time.Second), true)
	equal(t, "shorter at a fast server", wait(1000, 5*time.Second) < wait(10, 5*time.Second)/2, true)
	equal(t, "no faster than the pace", wait(1, 0) >= time.Second, true)
}

func TestProbeGoesWhenTheServerSaidItWouldAccept(t *testing.T) {
	for kind, believed := range map[Kind]bool{Throttled: true, Busy: false} {
		r := limited(kind, 1)
		r.serveTurns(leastSample)
		r.refuseFor(3 * time.Second)
		r.delay = time.Second
		r.refuse(r.turn())
		equal(t, "waits just that long", r.wait() <= 2*time.Second, believed)
	}
}

// At a limiter that counts refusals, clients that all came back when told would keep it shut.
func TestProbesGrowSparseWhateverShortDelayIsAskedFor(t *testing.T) {
	r := limited(Throttled, 1)
	r.delay = time.Second
	r.refuseFor(time.Minute)
	equal(t, "wait", r.wait(), longestProbe)
}

// held returns a rig whose server has been saying for five seconds that it will accept at(70).
func held() *rig {
	r := limited(Throttled, 10)
	for r.opens(r.meter.inFlight) < at(15) {
		probe := r.turn()
		r.delay = at(70).Sub(r.now) - r.refusesIn
		r.refuse(probe)
	}
	return r
}

func TestDelayHoldsOthersOnceItsEndHasBeenNamedAgainLater(t *testing.T) {
	r := held()
	equal(t, "opens", r.opens(r.meter.inFlight), at(70))
	equal(t, "probes went on for longer than rounding explains", r.now > at(10).Add(rounding), true)
	for _, tc := range []struct{ named, want float64 }{{70.5, 70}, {69.5, 69.5}} {
		r.delay = at(tc.named).Sub(r.now)
		r.refuse(r.burst(1)...)
		equal(t, "opens", r.opens(r.meter.inFlight).Sub(at(tc.want)).Round(10*ms), 0)
	}
	r.serve(r.burst(1)...)
	equal(t, "a success ends the hold", r.wait() <= longestProbe, true)
}

func TestDelayThatNeverShortensHoldsNoOne(t *testing.T) {
	r := limited(Throttled, 10)
	r.delay = time.Minute
	r.refuseFor(30 * time.Second)
	equal(t, "waits only for a probe", r.wait() <= longestProbe, true)
}

func TestRefusalsThatMeasuredNothingAreSoonLeftBehind(t *testing.T) {
	for name, tc := range map[string]struct {
		*rig
		refusedFor time.Duration
	}{
		"from the start":         {newRig(Throttled), 30 * time.Second},
		"longer than any window": {settled(Throttled), 2 * longestWindow},
	} {
		tc.refuseFor(tc.refusedFor)
		tc.serveTurns(1)
		began := tc.now
		tc.serveTurns(2)
		equal(t, name+": not all go at once", tc.now.Sub(began) > shortestProbe/2, true)
		tc.serveTurns(100)
		equal(t, name+": a hundred go in a second or two", tc.now.Sub(began) < 2*time.Second, true)
	}
}

func TestRampStartsFromTheMeasureAndSlowsNothingThatWasFree(t *testing.T) {
	r := limited(Throttled, 10)
	r.serveTurns(3 * calmRequests)
	r.ramp()
	near(t, "rate", r.level(), 10*(1-margin))
	r.letGo()
	r.ramp()
	equal(t, "state", r.state, free)
}

func TestRefusalsThatSlowingDoesNotCureAreNoise(t *testing.T) {
	refusalsToLetGo := func(kind Kind) int {
		r := newRig(kind)
		for r.state == free {
			r.serveTurns(3)
			r.refuse(r.turn())
		}
		n := r.refuseEvery(4, 99)
		r.serveTurns(3)
		r.refuse(r.turn())
		equal(t, "state after the next refusal", r.state, free)
		return n
	}
	throttled, busy := refusalsToLetGo(Throttled), refusalsToLetGo(Busy)
	equal(t, "429s get a fair trial", throttled >= maxCredit/2 && throttled <= 2*maxCredit, true)
	equal(t, "503s get a short one", busy > 0 && busy <= convincing, true)
}

func TestOnlyA503IsDismissedBeforeASuccess(t *testing.T) {
	for kind, want := range map[Kind]state{Throttled: paced, Busy: free} {
		r := settled(kind)
		r.evidence.credit = 0
		r.refuse(r.turn())
		equal(t, "state", r.state, want)
		equal(t, "waits", r.wait() > 0, want != free)
	}
}

func TestRunOf503sOnTrialEndsThePace(t *testing.T) {
	r := settled(Busy)
	r.evidence.credit = convincing - 0.5
	for range convincing - 1 {
		r.refuse(r.turn())
		equal(t, "slowed on trial", r.state != free, true)
	}
	r.refuse(r.turn())
	equal(t, "state", r.state, free)
}

func TestLongRunOf503sIsALimit(t *testing.T) {
	r := limited(Busy, 10)
	r.refuseFor(time.Second)
	equal(t, "state", r.state, blocked)
}

func TestPatienceGrowsOnceAScopeHasServedAndAgainOnceItHasReopened(t *testing.T) {
	never := newRig(Throttled)
	never.refuseFor(time.Second)
	served, reopened := limited(Throttled, 10), settled(Throttled)
	reopened.letGo()
	reopened.serveTurns(1)
	equal(t, "never served", never.patience(), longestWindow)
	equal(t, "served", served.patience() > never.patience(), true)
	equal(t, "reopened", reopened.patience() > served.patience(), true)
}

func TestCapIsWhatIsInFlightWhenARefusalReturns(t *testing.T) {
	r, five := full()
	equal(t, "cap", r.level(), 5)
	r.serve(five...)
	equal(t, "state", r.state, capped)
	near(t, "gap", r.gap(), r.servesIn/5)
	again := r.burst(6)
	r.refuse(again[5])
	r.serve(again[0])
	equal(t, "wait with four in flight", r.wait(), 0)
	r.burst(1)
	equal(t, "a sixth waits", r.wait() > 0, true)
}

func TestCapRisesByOneAfterACalmAndFallsBackWhenThatIsRefused(t *testing.T) {
	r, five := full()
	r.serve(five...)
	r.serveTurns(calmRequests)
	r.age(time.Hour)
	r.burst(5)
	r.refuse(r.turn())
	equal(t, "cap after a refusal", r.level(), 5)
	calm := capCalms * calmRequests * r.servesIn / 5
	near(t, "calm", r.wait(), calm)
	r.turn()
	near(t, "cap after a calm", r.level(), 6)
	equal(t, "the next step comes sooner", r.wait() < calm/2, true)
}

func TestCapHoldsForSomeRoundTripsBeforeAnyAnswer(t *testing.T) {
	r, _ := full()
	near(t, "wait", r.wait(), capCalms*calmGrowth*r.refusesIn)
}

// What is in flight may be long polls, which take up no room at the server.
func TestNewCapIsSoonTriedHoweverSlowTheAnswers(t *testing.T) {
	r, five := full()
	r.answerTime = time.Minute
	r.refuse(five[0])
	near(t, "wait", r.wait(), longestProbe/2)
}

// missOnce has the server refuse an attempt with only one other in flight, which is then served.
func (r *rig) missOnce() {
	other := r.burst(1)
	r.base = 5
	r.refuse(r.burst(1)...)
	r.serve(other...)
}

func TestRefusalsUnderTheCapEndItUnlessTheyAreRare(t *testing.T) {
	for between, want := range map[int]state{0: paced, 2 * calmRequests: capped} {
		r, five := full()
		r.serve(five...)
		r.serveTurns(10 * calmRequests) // these forgive nothing in advance
		for range convincing + 1 {
			if r.state == capped {
				r.missOnce()
			}
			r.serveTurns(between)
		}
		equal(t, "state", r.state, want)
	}
}

func TestRefusalsAtTheCapDoNotEndIt(t *testing.T) {
	r, five := full()
	r.serve(five...)
	r.burst(5)
	for range 2 * convincing {
		r.refuse(r.turn())
	}
	equal(t, "state", r.state, capped)
}

func TestNoCapExplainsQuickAnswers(t *testing.T) {
	r, five := full()
	r.servesIn = 2 * ms
	r.serve(five...)
	equal(t, "state", r.state, paced)
}

func TestNoCapExplainsARefusalWithNothingInFlight(t *testing.T) {
	r := newRig(Throttled)
	r.refuse(r.burst(20)...)
	equal(t, "state", r.state, paced)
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
			case event == 1 && seed%5 == 0:
				r.ramp()
			case event < 4, event < 10 && r.wait() > time.Hour:
				flying = append(flying, ticket{sent: r.send().sent, forced: true})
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
			sane := r.level() > 0 && r.level() < math.Inf(1) && r.gap() >= 0 && r.gap() < clock.Forever && r.opens(r.meter.inFlight) < clock.Never
			if r.state != free && !sane {
				t.Fatalf("seed %d, step %d: level %v, gap %v in %+v", seed, step, r.level(), r.gap(), r.controller)
			}
		}
	}
}

func TestPauseBeforeAProbeCountsAsPartOfTheWindow(t *testing.T) {
	r := limited(Throttled, 10)
	r.refuse(r.turn())
	r.now = at(20)
	r.serveTurns(1)
	near(t, "rate", r.level(), 5*(1-margin))
}

func TestCallsDoNotAllFollowTheFirstAfterNothingWasAccepted(t *testing.T) {
	r := newRig(Throttled)
	r.sleep(time.Second)
	r.refuse(r.burst(20)...)
	r.turn()
	about(t, "wait", r.wait(), time.Second)
}

func TestRampNeedsNoRefusalSinceCountingBegan(t *testing.T) {
	r := limited(Throttled, 10)
	r.meter = *newMeter() // as when a trait opens
	r.ramp()
	r.turn()
	equal(t, "waits little", r.wait() <= shortestProbe, true)
}

func TestNoCapIsTriedIfAnswersAreKnownToBeQuick(t *testing.T) {
	r := newRig(Throttled)
	r.serveTurns(10)
	r.refuse(r.burst(25)[5:]...)
	equal(t, "state", r.state, paced)
}

func TestRunOf429sBlocksEvenOnLittleEvidence(t *testing.T) {
	r := settled(Throttled)
	r.evidence.credit = 1
	r.refuse(r.turn())
	r.refuse(r.turn())
	equal(t, "state", r.state, blocked)
}

func TestFirstWaveThatBreaksIntoSteadyTrafficIsSoonLeftBehind(t *testing.T) {
	r := newRig(Throttled)
	r.serveTurns(100)
	r.now = at(10)
	r.refuse(r.burst(20)...)
	r.serveTurns(100)
	equal(t, "a hundred go in a second or two", r.now < at(12), true)
}

func TestPaceIsSoonLeftBehindAfterAnOutageButNotAfterAWindow(t *testing.T) {
	for name, tc := range map[string]struct {
		kind       Kind
		refusedFor time.Duration
		ramps      bool
	}{
		"503s for long":    {Busy, 2 * busyGrace, true},
		"503s for a while": {Busy, busyGrace / 4, false},
		"429s for long":    {Throttled, 2 * busyGrace, false},
	} {
		r := settled(tc.kind)
		r.refuseFor(tc.refusedFor)
		r.serveTurns(1)
		began := r.now
		r.serveTurns(100)
		equal(t, name, r.now.Sub(began) < 2*time.Second, tc.ramps)
	}
}

func TestCapThatHasDoubledStillHolds(t *testing.T) {
	r, five := full()
	r.serve(five...)
	r.serveTurns(2)
	equal(t, "it has doubled", r.level() > 10, true)
	r.turn()
	equal(t, "state", r.state, capped)
}

func TestOnlyASuccessSentAfterTheRefusalsShowsThatTheyEnd(t *testing.T) {
	r, five := full()
	before := r.patience()
	r.serve(five[0])
	equal(t, "patience after one of the first wave", r.patience(), before)
	r.serve(r.burst(1)...)
	r.serve(five[1])
	equal(t, "it grows with a later one, and stays", r.patience() > before, true)
}

func TestTrialOf503sSurvivesOneRefusal(t *testing.T) {
	r := newRig(Busy)
	for r.state == free {
		r.serveTurns(1)
		r.refuse(r.turn())
	}
	r.refuse(r.turn())
	equal(t, "still slowed", r.state != free, true)
}

// reopening returns a rig whose fast server takes a second to refuse, and has been shut.
func reopening(stillInFlight int) *rig {
	r := limited(Throttled, 1000)
	r.serveTurns(leastSample)
	r.burst(stillInFlight)
	r.refusesIn, r.refusalTime = time.Second, time.Second
	r.refuse(r.turn())
	r.refuse(r.turn())
	return r
}

func TestServerThatWasShutIsSentMoreOnlyAsItAcceptsMore(t *testing.T) {
	r := reopening(0)
	r.serveTurns(2)
	began := r.now
	r.serveTurns(2)
	about(t, "two more take about a round trip", r.now.Sub(began), r.refusesIn)
	r.serveTurns(2000)
	near(t, "wait once it has accepted many", r.turn().sent.Sub(r.opens(r.meter.inFlight)).Abs(), r.gap())
}

func TestAbandonedAttemptsSlowAReopeningToARoundTripAtWorst(t *testing.T) {
	for abandoned := range 5 {
		r := reopening(abandoned)
		r.meter.inFlight = 0
		r.serveTurns(1)
		r.turn()
		equal(t, "wait", r.wait() > r.refusesIn/3 && r.wait() <= r.refusesIn, true)
	}
}

func TestDelayThatA503AsksForLengthensNoCalm(t *testing.T) {
	r := settled(Busy)
	r.age(time.Hour)
	r.delay = time.Minute
	r.refuse(r.turn())
	equal(t, "the calm is short", r.timeToRegain() < r.delay/4, true)
}

func TestRefusalsUnderARateDoNotRuleOutALaterCap(t *testing.T) {
	r := limited(Throttled, 10)
	r.servesIn = time.Second
	r.refuseEvery(3, 2*convincing)
	r.letGo()
	r.refuse(r.burst(25)[5:]...)
	equal(t, "state", r.state, capped)
}

func TestRateIsNotTakenFromWhatIsInFlight(t *testing.T) {
	r := settled(Throttled)
	r.answerTime = time.Second
	r.turn()
	r.refuse(r.turn())
	about(t, "rate", r.level(), 10)
}

func TestSlowRefusalsOfOneWaveHoldNoOne(t *testing.T) {
	r := settled(Throttled)
	wave := r.burst(2)
	for _, attempt := range wave {
		r.sleep(2 * rounding)
		r.delay = at(70).Sub(r.now)
		r.refuse(attempt)
	}
	equal(t, "waits no longer than for a probe", r.wait() <= longestProbe, true)
}

func TestCapCanEndWithNoRefusalSinceCountingBegan(t *testing.T) {
	r, five := full()
	r.meter.spells = newMeter().spells // as when a trait opens
	r.servesIn = ms
	r.serve(five...)
	equal(t, "state", r.state, paced)
}

func TestSuccessOfAForcedAttemptEndsTheProbing(t *testing.T) {
	r := limited(Throttled, 10)
	r.refuseFor(10 * time.Second)
	r.serve(r.burst(1)...)
	equal(t, "state", r.state, paced)
	equal(t, "wait", r.wait(), 0)
}

func TestWaveAboveACapIsNoSignOfARate(t *testing.T) {
	r, five := full()
	r.serve(five...)
	r.refuse(r.burst(50)[5:]...)
	equal(t, "state", r.state, capped)
	equal(t, "cap", r.level(), 5)
}

func TestAnswersToSlowedAttemptsDoNotCountAsFullSpeed(t *testing.T) {
	r, five := full()
	r.serve(five...)
	slowed, share := r.burst(5), r.evidence.share()
	r.letGo()
	r.serve(slowed...)
	equal(t, "share refused at full speed", r.evidence.share(), share)
}

func TestPauseAfterARefusalCountsAsUnusedOnceNobodyCanBeBackingOff(t *testing.T) {
	for _, tc := range []struct {
		delay, pause time.Duration
		unused       bool
	}{{0, longestProbe, false}, {0, time.Minute, true}, {time.Minute, 70 * time.Second, false}} {
		r := settled(Throttled)
		r.delay = tc.delay
		r.refuse(r.turn())
		served := r.meter.served
		r.sleep(tc.pause)
		r.turn()
		equal(t, fmt.Sprint(tc), r.meter.served > served, tc.unused)
	}
}

func TestCapIsNotTakenForARateWhenItGivesWay(t *testing.T) {
	r, five := full()
	r.base, r.servesIn = 1e6, 2*ms
	r.serve(five[0])
	near(t, "rate", r.base, r.meter.rate(r.refusalTime))
}

func TestLongDelayDoesNotHurryTheProbes(t *testing.T) {
	wait := func(delay time.Duration) time.Duration {
		r := limited(Throttled, 1)
		r.refuseFor(time.Second)
		r.delay = delay
		r.refuse(r.turn())
		return r.wait()
	}
	equal(t, "wait", wait(time.Hour), wait(0))
}

func TestNew503sAreProbedOftenWithinTheirGrace(t *testing.T) {
	for name, tc := range map[string]struct {
		r     *rig
		often bool
	}{"new 503s": {limited(Busy, 10), true}, "503s that have ended before": {settled(Busy), false}, "429s": {limited(Throttled, 10), false}} {
		tc.r.refuseFor(busyGrace)
		equal(t, name, tc.r.wait() < busyGrace/5, tc.often)
	}
}
