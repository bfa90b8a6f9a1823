package pace

import "testing"

// sendFast sends attempts at full speed, of which the last of every so many is refused.
// It returns how many of those refusals would have started a trial.
func (e *evidence) sendFast(attempts, every int) (trials int) {
	for i := 1; i <= attempts; i++ {
		if i%every != 0 {
			e.served(false, false)
		} else if e.refused(false, false, true); e.excess >= byChance(true) {
			e.startTrial(true)
			trials++
		}
	}
	return trials
}

// survives sends slowed attempts, of which the last of every so many is refused. It reports
// whether they are still taken to be limited.
func (e *evidence) survives(attempts, every int) bool {
	for i := 1; i <= attempts && e.credit >= 0; i++ {
		if i%every != 0 {
			e.served(true, false)
		} else {
			e.refused(true, false, true)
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
	e.slowed.refused = memory
	e.dismiss()
	e.served(false, false)
	equal(t, "trials", e.sendFast(3*convincing, 1) > 0, true)
	e.sendFast(20*memory, 1)
	e.excess = 0
	equal(t, "trials much later", e.sendFast(3*convincing, 1) > 0, true)
}

func TestDismissalExcusesOnlyWhatWasRefusedAtBothSpeeds(t *testing.T) {
	for name, tc := range map[string]struct {
		fast, slowed int // one in so many is refused
		retried      bool
	}{
		"as many at both":     {4, 4, false},
		"few when slowed":     {4, 40, true},
		"few at a full speed": {15, 2, true},
	} {
		var e evidence
		e.sendFast(60, tc.fast)
		for range 10 {
			e.credit = maxCredit
			e.survives(tc.slowed, tc.slowed)
		}
		e.dismiss()
		equal(t, name, e.sendFast(100, 3) > 0, tc.retried)
	}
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
		e.refused(true, true, true)
	}
	equal(t, "credit", e.credit, before)
}

func TestEvidenceIsWeakUnlessManyAndALargeShareWereRefused(t *testing.T) {
	for name, tc := range map[string]struct {
		servedFirst, attempts, every int
		weak                         bool
	}{
		"a few in a row":           {0, 2 * convincing, 1, true},
		"a small share":            {0, memory, 6, true},
		"half":                     {0, memory, 2, false},
		"many, after a long quiet": {10 * memory, 5 * convincing, 1, false},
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
	e.sendFast(2*memory, 3*memory) // the rest of a large first wave
	equal(t, "survives", e.survives(memory, 2*memory), true)
}

func TestRunOfRefusalsDoesNotWeakenAProvedLimit(t *testing.T) {
	e := flooded()
	e.survives(calmRequests, 2*calmRequests)
	e.survives(convincing+1, 1)
	equal(t, "survives a bad stretch", e.survives(maxCredit, 2), true)
}

func TestTrialOf503sSurvivesOneRefusal(t *testing.T) {
	var e evidence
	for opened := false; !opened; opened = e.excess >= byChance(false) {
		e.served(false, false)
		e.refused(false, false, false)
	}
	e.startTrial(false)
	e.refused(true, false, false)
	equal(t, "survives", e.credit >= 0, true)
}

func TestOnlyHeavyNoiseIsTriedAgain(t *testing.T) {
	for oneIn, want := range map[int]bool{4: true, 20: false} {
		e := evidence{noise: 1 / float64(oneIn)}
		tried := false
		for i := 1; i <= memory*oneIn && !tried; i++ {
			if i%oneIn > 0 {
				e.served(false, false)
				continue
			}
			e.refused(false, false, false)
			tried = e.needsTrial(false)
			equal(t, "tried at once", tried && i < memory, false)
		}
		equal(t, "tried again", tried, want)
		e.startTrial(false)
		equal(t, "due after a trial", e.needsTrial(false), false)
	}
}
