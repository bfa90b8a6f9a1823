package pace

import (
	"slices"
	"time"

	"github.com/retry/retry/internal/clock"
)

// A meter measures the rate at which a server accepts attempts.
//
// Whenever a limiter refuses, it has nothing left, be it a bucket or a window. So what it
// accepted from the end of one spell of refusals to the end of another, over the time
// between them, is its rate. An attempt counts as accepted until it is refused, so slow
// answers delay nothing.
type meter struct {
	served, inFlight float64
	spells           []spell // oldest first; the first only marks where counting begins
}

// A spell is a stretch of time in which nothing was accepted.
type spell struct {
	from, to clock.Instant
	accepted float64 // in all, before it
	repeated bool    // an attempt that was sent after its first refusal was refused too
}

const (
	// leastSample is how many accepted attempts a measure should rest on. Each spell has
	// one before it at least, so that is also how many spells are worth keeping.
	leastSample = 15
	// A long spell is the closed part of a window. Its measure starts at an earlier spell
	// that lasted at least this share as long, and not at a stray refusal in mid-window.
	likeLength = 0.9
)

func (m *meter) last() *spell { return &m.spells[len(m.spells)-1] }

// accepted returns how many attempts have been accepted in all.
func (m *meter) accepted() float64 { return m.served + m.inFlight }

// refused takes in the refusal of an attempt that was sent at the instant sent, and is no longer in flight.
func (m *meter) refused(sent, now clock.Instant) {
	if len(m.spells) == 1 || sent > m.last().to {
		m.spells = append(m.spells, spell{from: sent, to: now, accepted: m.accepted() + 1})
	}
	if len(m.spells) > leastSample+1 {
		// Counting begins at least a window ago, however many stray refusals have come since.
		if now.Sub(m.spells[1].to) > longestWindow {
			m.spells[0] = m.spells[1]
		}
		m.spells = slices.Delete(m.spells, 1, 2)
	}
	m.last().accepted--
	if n := len(m.spells); n > 2 && m.last().accepted <= m.spells[n-2].accepted {
		m.spells = append(m.spells[:n-2], spell{m.spells[n-2].from, m.last().to, m.last().accepted, true})
	}
}

// incident reports whether the last spell, which ends now, may have been no limit's. That
// is so if it began before anything was accepted, if it outlasted any window, or if it is
// the first and broke into steady traffic. A real limit will be met again.
func (m *meter) incident(now clock.Instant) bool {
	last := m.last()
	brokeIn := len(m.spells) == 2 && last.from.Sub(m.spells[0].to) > 5*time.Second
	return last.accepted <= 0 || now.Sub(last.from) > longestWindow*3/2 || brokeIn
}

// lastRun returns how many were accepted just before the last spell, or 1 if none were.
func (m *meter) lastRun() float64 {
	return max(1, m.last().accepted-m.spells[max(0, len(m.spells)-2)].accepted)
}

// longestSpell returns the length of the longest that is still kept.
func (m *meter) longestSpell() (longest time.Duration) {
	for _, s := range m.spells[1:] {
		longest = max(longest, s.to.Sub(s.from))
	}
	return longest
}

// rate returns the attempts accepted in a second, up to the end of the last spell. No
// measure is taken to be shorter than roundTrip, in which a burst could not be stopped.
func (m *meter) rate(roundTrip time.Duration) float64 {
	last, from := m.last(), m.spells[0]
	for i := len(m.spells) - 2; i > 0; i-- {
		// One attempt between two spells may have slipped through by luck, and measures nothing.
		if s := m.spells[i]; last.accepted-s.accepted > 1 && s.to.Sub(s.from).Seconds() >= likeLength*last.to.Sub(last.from).Seconds() {
			from = s
			if last.accepted-s.accepted >= leastSample {
				break
			}
		}
	}
	return max(last.accepted-from.accepted, 1) / max(last.to.Sub(from.to), roundTrip).Seconds()
}
