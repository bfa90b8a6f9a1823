package trait

import (
	"fmt"
	"math"
	"math/rand/v2"
	"testing"
)

const idTrait Set = 1 << (firstSegment + 1)

// stranger is an id that no test puts in trouble.
const stranger = -1

func item(id int) *Values { return Of(request("GET", fmt.Sprint("/items/", id))) }

// items is a Pattern over GET /items/N.
type items struct {
	Pattern
	t *testing.T
}

// troubledItems returns the pattern after trouble has come once to each of the first n ids.
func troubledItems(t *testing.T, n int) *items {
	p := &items{Exactly(item(0)), t}
	for id := range n {
		p.trouble(id)
	}
	return p
}

// twoMembers returns a closed pattern whose members are ids 0 and 1.
func twoMembers(t *testing.T) *items {
	p := troubledItems(t, 2)
	p.trouble(1)
	return p
}

func (p *items) trouble(id int) Set {
	p.Widen(item(id))
	return p.Troubled(item(id), false)
}

func (p *items) serve(id, times int) {
	for range times {
		p.Spared(item(id), false)
	}
}

func (p *items) wantBound(id int, want bool) {
	p.t.Helper()
	if got := p.Binds(item(id)); got != want {
		p.t.Errorf("id %d is bound: %v, want %v", id, got, want)
	}
}

// newValuesToOpen puts new ids in trouble until the trait opens, and returns how many it took.
func (p *items) newValuesToOpen() (n int) {
	for ; p.Open() == 0 && n < 99; n++ {
		p.trouble(1000 + n)
	}
	return n
}

func TestWideningCoversButBindsOnlyTheFirstValue(t *testing.T) {
	p := troubledItems(t, 1)
	if p.Width() != 0 || p.Distance(item(0)) != 0 || p.Distance(Of(request("PUT", "/items/1"))) != 2 {
		t.Fatal("an exact pattern should cover only its own request")
	}
	p.Widen(item(1))
	if p.Width() != 1 || p.Distance(item(stranger)) != 0 {
		t.Fatal("the id should be wild")
	}
	p.wantBound(0, true)
	p.wantBound(stranger, false)
}

func TestSecondTroubleInARowMakesAMember(t *testing.T) {
	p := troubledItems(t, 2)
	p.wantBound(1, false)
	p.serve(1, 1)
	p.trouble(1)
	p.wantBound(1, false)
	p.trouble(1)
	p.wantBound(1, true)
}

func TestThirdValueInTroubleOpensTheTrait(t *testing.T) {
	troubledItems(t, 2).wantBound(stranger, false)
	p := troubledItems(t, 3)
	p.wantBound(stranger, true)
	if p.Open() != idTrait {
		t.Errorf("open traits: %016b", p.Open())
	}
}

// A lone caller meets a window's limit with one new value in each window.
func TestNewValuesOpenTheTraitHoweverRare(t *testing.T) {
	p := troubledItems(t, 2)
	p.serve(stranger, 100)
	p.trouble(2)
	p.wantBound(stranger, true)
}

func TestProofClearsAMemberAtOnce(t *testing.T) {
	p := twoMembers(t)
	p.serve(0, 99)
	p.wantBound(0, true)
	p.Spared(item(0), true)
	p.wantBound(0, false)
}

func TestGuiltAndInnocenceAreBounded(t *testing.T) {
	p := troubledItems(t, 40)
	for range 3 {
		p.Spared(item(stranger), true)
	}
	p.wantBound(stranger, true)
	p.Spared(item(stranger), true)
	p.wantBound(stranger, false)
	for range 40 {
		p.Spared(item(stranger), true)
	}
	if n := p.newValuesToOpen(); n != widenAfter+1 { // innocence is worth one value at most
		t.Errorf("it took %d values to open again", n)
	}
}

func TestTroubleThatStaysWithAMemberClosesTheTrait(t *testing.T) {
	p := troubledItems(t, 3)
	p.serve(stranger, 9)
	p.trouble(2)
	p.wantBound(stranger, false)
	p.wantBound(2, true)
}

func TestRetryInTroubleShowsLittle(t *testing.T) {
	p := troubledItems(t, 3)
	p.serve(stranger, 99)
	p.Troubled(item(2), true)
	p.wantBound(stranger, true)
}

func TestRetriesShowNothingIfNoStrangerWasServed(t *testing.T) {
	p := troubledItems(t, 3)
	for range 5 {
		p.Troubled(item(2), true)
	}
	p.wantBound(stranger, true)
}

func TestSecondTroubleOfANonMemberIsNoSurprise(t *testing.T) {
	p := troubledItems(t, 3)
	p.serve(stranger, 99)
	p.trouble(1)
	p.wantBound(stranger, true)
}

func TestMemberThatIsSparedItsDueLeaves(t *testing.T) {
	p := twoMembers(t)
	for range widenAfter + 1 {
		p.wantBound(1, true)
		p.serve(1, 9)
		p.trouble(0)
	}
	p.wantBound(1, false)
}

func TestValueWithALimitOfItsOwnIsTheCulprit(t *testing.T) {
	for name, tc := range map[string]struct {
		p                *items
		served, troubled func(round int) int
		wantRound        int
	}{
		"another member is served":   {twoMembers(t), always(0), always(1), narrowAfter},
		"strangers are bound":        {troubledItems(t, 20), always(stranger), always(19), narrowAfter},
		"strangers are free":         {twoMembers(t), always(stranger), always(1), 0},
		"only itself is served":      {twoMembers(t), always(1), always(1), 0},
		"nothing else is served":     {troubledItems(t, 20), always(19), always(19), 0},
		"members take turns with it": {twoMembers(t), func(i int) int { return i % 2 }, func(i int) int { return 1 - i%2 }, 0},
	} {
		got := 0
		for round := 1; round <= 3*narrowAfter && got == 0; round++ {
			tc.p.serve(tc.served(round), 1)
			if tc.p.trouble(tc.troubled(round)) == idTrait {
				got = round
			}
		}
		if got != tc.wantRound {
			t.Errorf("%s: a culprit in round %d, want %d", name, got, tc.wantRound)
		}
	}
}

func always(id int) func(int) int { return func(int) int { return id } }

func TestNarrowedPatternCoversOnlyTheCulpritAndSharesNothing(t *testing.T) {
	p := troubledItems(t, 3)
	narrow := p.Narrowed(item(2), idTrait)
	if narrow.Width() != 0 || narrow.Open() != 0 || narrow.Distance(item(2)) != 0 || narrow.Distance(item(0)) != 1 {
		t.Errorf("got %+v", narrow)
	}
	if &narrow.suspects[0] == &p.suspects[0] {
		t.Error("the two share their suspects")
	}
}

func TestRecurringValuesTakeMoreToOpen(t *testing.T) {
	p := troubledItems(t, 3)
	p.serve(stranger, 1)
	if !p.Arrived(item(0)) {
		t.Error("a member that came back freed nothing")
	}
	if n := p.newValuesToOpen(); n != widenRecurringAfter-widenAfter {
		t.Errorf("it took %d more values to open", n)
	}
}

func TestArrivalFreesNothingUnlessAMemberRecursWhileOthersAreServed(t *testing.T) {
	p := troubledItems(t, 3)
	if p.Arrived(item(0)) {
		t.Error("freed although nothing is served")
	}
	p.serve(stranger, 1)
	if p.Arrived(item(stranger)) {
		t.Error("freed by a stranger")
	}
}

func TestOldestSuspectIsForgotten(t *testing.T) {
	p := troubledItems(t, maxSuspects)
	p.trouble(0)
	p.trouble(maxSuspects)
	if len(p.suspects) != maxSuspects || p.find(item(0)[firstSegment+1]) == nil || p.find(item(1)[firstSegment+1]) != nil {
		t.Errorf("%d suspects: want %d, with id 0 and without id 1", len(p.suspects), maxSuspects)
	}
}

func TestAnyEventsKeepAPatternBounded(t *testing.T) {
	for seed := range uint64(50) {
		random, p := rand.New(rand.NewPCG(seed, 0)), Exactly(item(0))
		for range 300 {
			v := Of(request("GET", fmt.Sprintf("/%d/%d", random.IntN(3), random.Uint64N(2+seed*seed))))
			p.Widen(v)
			p.Arrived(v)
			if random.IntN(3) == 0 {
				p.Troubled(v, random.IntN(2) == 0)
			} else {
				p.Spared(v, random.IntN(20) == 0)
			}
			for _, r := range p.records {
				if math.IsNaN(float64(r.guilt)) || p.Distance(v) != 0 || p.open&^p.wild != 0 || len(p.suspects) > maxSuspects {
					t.Fatalf("seed %d: %+v", seed, p)
				}
			}
		}
	}
}

func TestOnlyAnExactOrNearPatternWidens(t *testing.T) {
	far := Of(request("PUT", "/others/1"))
	for name, tc := range map[string]struct {
		p    Pattern
		to   *Values
		want bool
	}{
		"an exact one, however far": {Exactly(item(0)), far, true},
		"a wide one, by one trait":  {twoMembers(t).Pattern, Of(request("PUT", "/items/1")), true},
		"a wide one, by two":        {twoMembers(t).Pattern, far, false},
		"one that was split off":    {twoMembers(t).Narrowed(item(1), idTrait), item(2), false},
	} {
		widened := tc.p.Widen(tc.to)
		if covers := tc.p.Distance(tc.to) == 0; widened != tc.want || covers != tc.want {
			t.Errorf("%s: widened %v and covers %v, want %v", name, widened, covers, tc.want)
		}
	}
}
