package pace

import "testing"

// sendFast sends attempts at full speed, of which the first of every so many is refused.
func (e *evidence) sendFast(attempts, every int) {
	for i := range attempts {
		e.sentFast(one(i%every == 0))
	}
}

func TestRareRefusalsLeaveNoEvidence(t *testing.T) {
	var e evidence
	e.sendFast(1000, 25)
	equal(t, "excess", e.excess, 0)
	equal(t, "share", e.fastShare(), 0)
	e.sendFast(3, 1)
	near(t, "excess after three in a row", e.excess, 2.85)
	near(t, "share, leaving out two of them", e.fastShare(), 1.0/3)
}

func TestKnownNoiseIsToleratedAndTallied(t *testing.T) {
	e := evidence{noise: 0.25}
	e.sendFast(100, 4)
	equal(t, "excess", e.excess, 0)
	if share := e.fastShare(); share < 0.2 || share > 0.25 {
		t.Errorf("share: got %v, want just under a quarter", share)
	}
}

func TestNoiseFades(t *testing.T) {
	e := evidence{noise: 0.5}
	e.sendFast(noiseMemory, noiseMemory)
	near(t, "noise", e.noise, 0.184)
}

func TestSlowedSuccessEarnsCreditByTheShareRefusedAtFullSpeed(t *testing.T) {
	e := evidence{fast: tally{502, 498}}
	e.servedSlowly()
	near(t, "credit", e.credit, helpful/2)
	for range 100 {
		e.servedSlowly()
	}
	equal(t, "the most credit", e.credit, maxCredit)
}

func TestSlowedSuccessesLowerTheNoise(t *testing.T) {
	e := evidence{fast: tally{900, 98}, slowed: tally{refused: 10}}
	for range 88 {
		e.servedSlowly()
	}
	e.dismiss()
	near(t, "noise", e.noise, 0.15)
}

func TestNoiseIsTheLeastThatTheTalliesAllow(t *testing.T) {
	for want, e := range map[float64]evidence{
		0.15: {slowed: tally{100, 898}, fast: tally{400, 598}},
		0.2:  {slowed: tally{400, 598}, fast: tally{200, 798}},
		0.5:  {slowed: tally{900, 98}, fast: tally{900, 98}},
	} {
		e.dismiss()
		near(t, "noise", e.noise, want)
	}
}
