package pace

import "testing"

// sendFast sends attempts at full speed, of which the last of every so many is refused.
// It returns how many of those refusals would have started a trial.
func (e *evidence) sendFast(attempts, every int) (started int) {
	for i := 1; i <= attempts; i++ {
		if i%every != 0 {
			e.served(false, false)
		} else if e.refused(false, false, Throttled); e.excess >= trials[Throttled].byChance {
			e.credit = trials[Throttled].credit
			started++
		}
	}
	return started
}

// survives sends slowed attempts, of which the last of every so many is refused. It reports
// whether they are still taken to be limited.
func (e *evidence) survives(attempts, every int) bool {
	for i := 1; i <= attempts && e.credit >= 0; i++ {
		if i%every != 0 {
			e.served(true, false)
		} else {
			e.refused(true, false, Throttled)
		}
	}
	return e.credit >= 0
}

// flooded returns the evidence of fifty 429s in a row.
func flooded() *evidence {
	e := new(evidence)
	e.sendFast(50, 1)
	return e
}

func TestRareRefusalsStartNoTrialAndHideNoLimit(t *testing.T) {
	var e evidence
	equal(t, "trials", e.sendFast(5000, 50), 0)
	equal(t, "a limit is then seen", e.sendFast(convincing+1, 1) > 0, true)
}

func TestShareThatIsToleratedStartsNoTrialFromTheFirst(t *testing.T) {
	equal(t, "trials", new(evidence).sendFast(memory, 20), 0)
}

func TestUsualNoiseIsLearned(t *testing.T) {
	var e evidence
	equal(t, "trials at first", e.sendFast(10*memory, 4) > 0, true)
	equal(t, "trials later", e.sendFast(memory, 4), 0)
	e.sendFast(10*memory, 10*memory)
	equal(t, "trials once it has been forgotten", e.sendFast(memory/4, 4) > 0, true)
}

func TestRefusingMostAttemptsNeverBecomesUsual(t *testing.T) {
	var e evidence
	e.sendFast(20*memory, 1)
	e.credit = -1
	e.dismissed()
	e.served(false, false)
	equal(t, "trials", e.sendFast(3*convincing, 1) > 0, true)
	e.sendFast(20*memory, 1)
	e.excess = 0
	equal(t, "trials much later", e.sendFast(3*convincing, 1) > 0, true)
}

func TestDismissalExcusesTheShareThatWasRefusedAtFullSpeed(t *testing.T) {
	for oneIn, triedAgain := range map[int]bool{4: false, 15: true} {
		var e evidence
		e.sendFast(60, oneIn)
		equal(t, "dismissed before the trial", e.dismissed(), false)
		e.survives(memory, 2)
		equal(t, "dismissed after it", e.dismissed(), true)
		equal(t, "one in three starts another", e.sendFast(100, 3) > 0, triedAgain)
	}
}

func TestDismissalForgetsNoNoise(t *testing.T) {
	e := evidence{noise: mostNoise, refusals: 1, attempts: memory, credit: -1}
	e.dismissed()
	equal(t, "trials", e.sendFast(memory, 4), 0)
}

func TestLimitSurvivesTheRefusalsOfItsOwnClimbs(t *testing.T) {
	equal(t, "survives", flooded().survives(200*calmRequests, calmRequests+1), true)
}

func TestEvidenceOfALimitGoesStale(t *testing.T) {
	e := flooded()
	equal(t, "survives noise at first", e.survives(100, 10), true)
	equal(t, "survives it for ever", e.survives(5000, 10), false)
}

func TestLongCalmDoesNotExcuseLongNoise(t *testing.T) {
	e := flooded()
	e.survives(100*calmRequests, 101*calmRequests)
	equal(t, "survives", e.survives(2*2*maxCredit, 2), false)
}

func TestLongRunOfRefusalsIsOneEventAndNoNoise(t *testing.T) {
	e := flooded()
	equal(t, "survives a run", e.survives(1000, 1), true)
	equal(t, "survives the noise after it", e.survives(10*maxCredit, 2), false)
}

func TestForcedAttemptsShowNothingEitherWay(t *testing.T) {
	e := flooded()
	e.survives(10, 2)
	before := e.credit
	for range 10 {
		e.served(true, true)
		e.refused(true, true, Throttled)
	}
	equal(t, "credit", e.credit, before)
}

func TestEvidenceIsWeakUnlessManyAndALargeShareWereRefused(t *testing.T) {
	for name, tc := range map[string]struct {
		servedFirst, attempts, every int
		weak                         bool
	}{
		"a few in a row":               {0, 2 * convincing, 1, true},
		"a small share":                {0, memory, 6, true},
		"many, but a share like noise": {0, 20 * convincing, 3, true},
		"half":                         {0, memory, 2, false},
		"many, after a long quiet":     {10 * memory, 5 * convincing, 1, false},
	} {
		var e evidence
		e.sendFast(tc.servedFirst, tc.servedFirst+1)
		e.sendFast(tc.attempts, tc.every)
		equal(t, name, e.weak(), tc.weak)
	}
}

func TestBurstWithinUsualNoiseIsWeakEvidence(t *testing.T) {
	var e evidence
	e.sendFast(10*memory, 10)
	e.sendFast(5*convincing, 1)
	equal(t, "weak", e.weak(), true)
}

func TestSlowedSuccessNeverCountsAgainstALimit(t *testing.T) {
	var e evidence
	e.sendFast(convincing+1, 1)
	e.sendFast(2*memory, 3*memory)     // the rest of a large first wave
	e.refused(false, false, Throttled) // and its last
	equal(t, "survives", e.survives(memory, 2*memory), true)
}

func TestRunOfRefusalsDoesNotWeakenAProvedLimit(t *testing.T) {
	e := flooded()
	e.survives(calmRequests, 2*calmRequests)
	e.survives(convincing+1, 1)
	equal(t, "survives a bad stretch", e.survives(maxCredit, 2), true)
}

func TestSuccessesOfTheFirstWaveDoNotEraseItsRefusals(t *testing.T) {
	e := flooded()
	for e.excess > 0 {
		e.served(false, false)
	}
	e.served(false, false)
	equal(t, "survives its climbs", e.survives(200*calmRequests, calmRequests+1), true)
}

func TestFloodOfRefusalsIsForgottenOnceManyHaveBeenServed(t *testing.T) {
	var e evidence
	e.sendFast(10*memory, 1)
	equal(t, "trials at a stray refusal", e.sendFast(memory, memory), 0)
}

func TestRunOfRefusalsIsOneEventUnlessOf503sOnTrial(t *testing.T) {
	for name, tc := range map[string]struct {
		kind         Kind
		credit, cost float64
	}{
		"429s on trial":   {Throttled, 2, 1},
		"503s on trial":   {Busy, 2, convincing},
		"503s of a limit": {Busy, maxCredit, 1},
	} {
		e := evidence{credit: tc.credit}
		for range convincing {
			e.refused(true, false, tc.kind)
		}
		equal(t, name, tc.credit-e.credit, tc.cost)
	}
}

func TestNoAttemptsMakeAShareOfZero(t *testing.T) { equal(t, "share", new(evidence).share(), 0) }
