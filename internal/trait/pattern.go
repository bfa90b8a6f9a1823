package trait

import (
	"math"
	"math/bits"
	"slices"
)

// A Pattern says which requests share some trouble.
//
// It starts as the traits of one request. A trait goes wild when a request that differs
// in it meets the same trouble. At first that binds only its members, which are the
// values that were in trouble, so another tenant or method stays free. If trouble keeps
// coming to values that it has not met, as with /items/N, the trait opens: it binds
// every value. It closes again if the trouble turns out to stay with the members.
type Pattern struct {
	values     Values
	wild, open Set
	narrowed   bool
	records    [positions]record // of the wild traits
	suspects   []suspect         // of all the wild traits together, oldest first
	served     float32           // attempts since the last trouble
}

// A record is how trouble has fallen among the values of one wild trait.
type record struct {
	guilt     float32 // the trouble that new values have had, less what they were spared
	strangers float32 // attempts served since the last trouble, whose value was no member
	last      uint32  // the latest value in trouble
	recurs    bool    // a value in trouble has come back in a later call
	run       uint8   // how often in a row it was, with other members served in between
}

// A suspect is a value that has been in trouble.
type suspect struct {
	value   uint32
	strikes float32 // more than one for a member
	served  float32 // attempts since the last trouble
}

const (
	// A trait opens once this many new values have been in trouble. A member leaves once
	// it has been spared as many troubles that were its due.
	widenAfter = 3
	// Values that recur, such as tenants, can be bound one by one. So it takes more of them.
	widenRecurringAfter = 9
	// A value that is in trouble this often in a row, while other members are served,
	// has a limit of its own.
	narrowAfter = 6
	// maxSuspects bounds a Pattern's memory.
	maxSuspects = 96
)

// Exactly returns the Pattern that covers only requests with these values.
func Exactly(v *Values) Pattern { return Pattern{values: *v} }

// Width returns how many traits are wild.
func (p *Pattern) Width() int { return bits.OnesCount16(uint16(p.wild)) }

// Open returns the traits that bind every value.
func (p *Pattern) Open() Set { return p.open }

// Distance returns how many more traits would have to go wild for p to cover v.
func (p *Pattern) Distance(v *Values) int { return bits.OnesCount16(uint16(p.uncovered(v))) }

func (p *Pattern) uncovered(v *Values) (set Set) {
	for i := range v {
		if v[i] != p.values[i] {
			set |= 1 << i
		}
	}
	return set &^ p.wild
}

// Widen makes p cover v, and reports whether it did. It does if p is of a single request, or
// differs from v in just one trait, unless p was split from a wider Pattern. The values that
// p had are the first members.
func (p *Pattern) Widen(v *Values) bool {
	if p.narrowed || p.wild != 0 && p.Distance(v) > 1 {
		return false
	}
	for i := range p.uncovered(v).all {
		p.wild |= 1 << i
		p.records[i].guilt = 1
		p.accuse(p.values[i]).strikes = widenAfter + 1
	}
	return true
}

// Narrowed returns the part of p that has v's value of the culprit trait.
func (p Pattern) Narrowed(v *Values, culprit Set) Pattern {
	p.values, p.wild, p.open, p.suspects = *v, p.wild&^culprit, p.open&^culprit, slices.Clone(p.suspects)
	p.narrowed = true
	return p
}

// Binds reports whether v, which p covers, shares the trouble.
func (p *Pattern) Binds(v *Values) bool {
	for i := range (p.wild &^ p.open).all {
		if !p.find(v[i]).member() {
			return false
		}
	}
	return true
}

// find returns the suspect with this value, or nil.
func (p *Pattern) find(value uint32) *suspect {
	if i := slices.IndexFunc(p.suspects, func(s suspect) bool { return s.value == value }); i >= 0 {
		return &p.suspects[i]
	}
	return nil
}

func (s *suspect) member() bool { return s != nil && s.strikes > 1 }

// accuse returns the suspect with this value, having made it the newest.
func (p *Pattern) accuse(value uint32) *suspect {
	s := suspect{value: value}
	if known := p.find(value); known != nil {
		s = *known
	}
	p.suspects = slices.DeleteFunc(p.suspects, func(old suspect) bool { return old.value == value })
	p.suspects = append(slices.Delete(p.suspects, 0, max(0, len(p.suspects)+1-maxSuspects)), s)
	return &p.suspects[len(p.suspects)-1]
}

// Troubled counts trouble against v. If one of v's values should have a Pattern of its
// own, it returns that trait.
//
// Had all the values shared the trouble, it would have fallen on each by its share of the
// attempts since the last time. That share is credited to those that it missed.
func (p *Pattern) Troubled(v *Values, retry bool) (culprit Set) {
	attempts := p.served + 1
	var othersServed Set
	for i, s := range p.suspects {
		if s.served > 0 && s.value != v[s.value%positions] {
			othersServed |= 1 << (s.value % positions)
			s.strikes -= s.served / attempts
		}
		p.suspects[i] = suspect{value: s.value, strikes: s.strikes}
	}
	for i := range p.wild.all {
		r, known := &p.records[i], p.find(v[i])
		switch {
		case known == nil:
			p.blame(i, 1)
		case known.member():
			// The less of the traffic members are, the more it shows that they were hit again.
			// An item's id comes back in its own retry too, so a retry shows little.
			surprise := float32(-math.Log(float64(1 - r.strangers/attempts)))
			if retry {
				surprise = min(surprise, 1)
			}
			p.blame(i, -surprise)
		}
		// One refusal may be a stray. It takes a second in a row to make a member.
		s := p.accuse(v[i])
		s.strikes++
		if s.member() || r.guilt >= widenAfter {
			s.strikes = widenAfter + 1
		}
		if r.last != v[i] {
			r.last, r.run = v[i], 0
		}
		if othersServed.has(i) || p.open.has(i) && r.strangers > 0 {
			r.run++
		}
		if r.run == narrowAfter {
			r.run, culprit = 0, 1<<i
		}
		r.strangers = 0
	}
	p.served = 0
	return culprit
}

// Spared counts a success in favour of v. If it is proof, it clears v's values at once.
func (p *Pattern) Spared(v *Values, proof bool) {
	p.served++
	for i := range p.wild.all {
		known := p.find(v[i])
		if known.member() && !proof {
			known.served++
			continue
		}
		p.records[i].strangers++
		if known != nil {
			known.strikes = 0
		}
		if proof {
			p.blame(i, -widenAfter)
		}
	}
}

// Arrived takes in a call's first attempt. It reports whether that freed other requests,
// by showing that a trait's values recur while other values are being served.
func (p *Pattern) Arrived(v *Values) (freed bool) {
	wasOpen := p.open
	for i := range p.wild.all {
		if p.find(v[i]).member() && p.records[i].strangers > 0 {
			p.records[i].recurs = true
			p.blame(i, 0)
		}
	}
	return p.open != wasOpen
}

// blame changes the guilt of a trait's new values, which may open or close it.
func (p *Pattern) blame(i int, change float32) {
	r, opensAt := &p.records[i], float32(widenAfter)
	if r.recurs {
		opensAt = widenRecurringAfter
	}
	r.guilt = min(max(r.guilt+change, -1), widenRecurringAfter+widenAfter)
	if r.guilt >= opensAt {
		p.open |= 1 << i
	} else if r.guilt <= opensAt-widenAfter/2.0 {
		p.open &^= 1 << i
	}
}
