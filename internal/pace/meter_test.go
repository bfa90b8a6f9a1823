package pace

import (
	"math"
	"testing"
	"time"

	"github.com/retry/retry/internal/clock"
)

const ms = time.Millisecond

// at returns the instant this many seconds into a test that has no clock.
func at(seconds float64) clock.Instant { return clock.Instant(time.Hour + clock.Seconds(seconds)) }

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

// near allows an error of one part in a hundred.
func near[T ~float64 | ~int64](t *testing.T, what string, got, want T) {
	t.Helper()
	if within := math.Abs(float64(got-want)) <= math.Abs(float64(want))/100; !within {
		t.Errorf("%s: got %v, want about %v", what, got, want)
	}
}

func newMeter() *meter { return &meter{spells: []spell{{to: at(0)}}} }

// acceptThenRefuse has some attempts accepted, and then one refused at each of the times.
func (m *meter) acceptThenRefuse(accepted float64, seconds ...float64) {
	m.served += accepted
	for _, s := range seconds {
		m.refused(at(s), at(s))
	}
}

func TestFirstMeasureRunsFromTheStart(t *testing.T) {
	m := newMeter()
	m.acceptThenRefuse(40, 2)
	near(t, "rate", m.rate(ms), 20)
	near(t, "rate with a longer round trip", m.rate(4*time.Second), 10)
}

func TestMeasureOfNothingIsOneAttempt(t *testing.T) {
	m := newMeter()
	m.acceptThenRefuse(0, 2)
	near(t, "rate", m.rate(ms), 0.5)
	equal(t, "repeated", m.last().repeated, false)
}

func TestRefusalOfAnAttemptFromBeforeTheStartBeginsASpell(t *testing.T) {
	m := newMeter()
	m.served = 40
	m.refused(at(0), at(2))
	near(t, "rate", m.rate(ms), 20)
}

func TestRefusalsOfOneWaveAreOneSpell(t *testing.T) {
	m := newMeter()
	m.served, m.inFlight = 40, 1
	m.refused(at(1), at(2))
	m.inFlight--
	m.refused(at(1), at(3))
	near(t, "rate", m.rate(ms), 20)
	equal(t, "repeated", m.last().repeated, false)
}

func TestSpellsWithNothingAcceptedBetweenThemMerge(t *testing.T) {
	m := newMeter()
	m.acceptThenRefuse(40, 1, 2, 4)
	equal(t, "spell", *m.last(), spell{at(1), at(4), 40, true})
	near(t, "rate", m.rate(ms), 10)
}

func TestMeasureGoesBackJustFarEnoughForASample(t *testing.T) {
	m := newMeter()
	m.acceptThenRefuse(500, 1)
	m.acceptThenRefuse(100, 2)
	m.acceptThenRefuse(leastSample-1, 3)
	m.acceptThenRefuse(1, 4)
	near(t, "rate", m.rate(ms), leastSample/2.0)
}

func TestWindowIsMeasuredFromTheWindowBeforeAndNotFromAStray(t *testing.T) {
	m := newMeter()
	m.acceptThenRefuse(500, 5, 10)
	m.acceptThenRefuse(20, 11)
	m.acceptThenRefuse(80, 15, 20)
	near(t, "rate", m.rate(ms), 10)
}

func TestSpellsThatMayHaveBeenNoLimit(t *testing.T) {
	for name, tc := range map[string]struct {
		earlierSpell bool
		accepted     float64
		refusedAt    []float64
		now          float64
		want         bool
	}{
		"nothing was accepted":      {false, 0, []float64{1}, 2, true},
		"it broke into traffic":     {false, 10, []float64{30, 31}, 32, true},
		"one wave broke in":         {false, 10, []float64{30}, 32, true},
		"it came as traffic began":  {false, 10, []float64{1, 6}, 7, false},
		"it was not the first":      {true, 10, []float64{30, 31}, 32, false},
		"it outlasted every window": {true, 10, []float64{30, 31}, 300, true},
	} {
		m := newMeter()
		if tc.earlierSpell {
			m.acceptThenRefuse(10, 3)
		}
		m.acceptThenRefuse(tc.accepted, tc.refusedAt...)
		equal(t, name, m.incident(at(tc.now)), tc.want)
	}
}

func TestMeterKeepsFewSpells(t *testing.T) {
	m := newMeter()
	for i := range 100 {
		m.acceptThenRefuse(1, float64(i+1))
	}
	equal(t, "spells", len(m.spells), leastSample+1)
	near(t, "rate", m.rate(ms), 1)
}

func TestOneAttemptThatSlipsThroughAWindowMeasuresNothing(t *testing.T) {
	m := newMeter()
	m.acceptThenRefuse(99, 1, 5)
	m.acceptThenRefuse(1, 6, 10)
	near(t, "rate", m.rate(ms), 10)
}

func TestLongestSpellOutlivesShorterOnesUntilItIsDropped(t *testing.T) {
	m := newMeter()
	m.acceptThenRefuse(10, 1, 6)
	for i := range leastSample {
		equal(t, "while it is kept", m.longestSpell(), 5*time.Second)
		m.acceptThenRefuse(10, float64(10+i))
	}
	equal(t, "afterwards", m.longestSpell(), 0)
}

func TestStrayRefusalsDoNotHideTheStartOfAWindow(t *testing.T) {
	m := newMeter()
	for i := range 50 {
		m.acceptThenRefuse(12, float64(i+1)/10)
	}
	m.acceptThenRefuse(0, 60)
	near(t, "rate", m.rate(ms), 10)
}

func TestCountingBeginsNotMuchMoreThanAWindowAgo(t *testing.T) {
	m := newMeter()
	for i := range 100 {
		m.acceptThenRefuse(1, 10*float64(i+1))
	}
	equal(t, "start", m.spells[0].to, at(1000-10*leastSample))
}
