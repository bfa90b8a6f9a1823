package pace

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/header"
)

// paths returns the path of each of the service's scopes, oldest first.
func (p client) paths() string {
	c := get("/")
	p.scope(c, limits)
	var paths []string
	for _, sc := range c.shard.scopes {
		paths = append(paths, strings.TrimPrefix(sc.label, "GET api.example "))
	}
	return strings.Join(paths, " ")
}

// neighbour returns a call to another service that hashes to the same shard.
func (p client) neighbour(service int) *Call {
	c := get("/a")
	p.scope(c, limits)
	c.Restart()
	c.service += uint64(service * len(p.shards))
	return c
}

func TestScopeWidensOnlyToWhatIsNear(t *testing.T) {
	for want, paths := range map[string][]string{
		"/a/*":          {"/a/b", "/a/c"},
		"/*/*":          {"/a/b", "/c/d"},
		"/a/*/*":        {"/a/b/c", "/a/d/c", "/a/d/e"},
		"/a/* /d/e/f":   {"/a/b", "/a/c", "/d/e/f"},
		"/*/* /d/e/f/g": {"/a/b", "/a/c", "/d/e/f/g", "/h/b"},
	} {
		withClient(t, func(t *testing.T, p client) {
			for _, path := range paths {
				p.try(get(path), failed)
			}
			equal(t, "scopes", p.paths(), want)
		})
	}
}

func TestLimitsAndFaultsHaveScopesOfTheirOwn(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.try(get("/a"), failed)
		p.try(get("/b"), throttled)
		p.try(get("/a"), throttled)
		equal(t, "scopes", p.paths(), "/a /*")
	})
}

func TestServicesInOneShardShareNoScope(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", throttled)
		c := p.neighbour(1)
		equal(t, "wait", p.send(c), 0)
		p.answer(throttled, c)
		equal(t, "scopes", p.paths(), "/a /a")
	})
}

func TestEachAnnouncedLimitHasItsOwnScope(t *testing.T) {
	in := func(size float64) Outcome {
		return Outcome{Kind: Throttled, Allowance: header.Quota{Limit: size}}
	}
	withClient(t, func(t *testing.T, p client) {
		p.try(get("/a"), in(5000))
		p.try(get("/b"), in(5000))
		p.try(get("/c"), in(0))
		equal(t, "a refusal that names none", p.paths(), "/*")
		p.try(get("/search"), in(30))
		equal(t, "one that names another", p.paths(), "/* /search")
		equal(t, "the scope that covers it", p.scope(get("/search"), limits).label, "GET api.example /search")
	})
	withClient(t, func(t *testing.T, p client) {
		p.try(get("/a"), in(0))
		p.try(get("/a"), in(5000))
		equal(t, "a scope that had none", p.paths(), "/a")
		p.try(get("/b"), in(5000))
		p.try(get("/c"), in(5000))
		equal(t, "the narrower, though older", p.scope(get("/a"), limits).label, "GET api.example /a")
	})
}

func TestNarrowestScopeOfAnAnnouncedLimitLearnsItsRefusals(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		for _, path := range []string{"/a/b", "/a/c", "/d/e/f", "/h/b", "/h/b/c", "/d/e/f", "/d/e/f", "/d/e/f"} {
			p.try(get(path), Outcome{Kind: Throttled, Allowance: header.Quota{Limit: 5000}})
		}
		equal(t, "reasons", p.reasons(), "[/d/e/f: refused]")
	})
}

func TestSuccessOfAMemberHealsItsScopeAndFreesItsRetries(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.answer(failed, p.wave("/items/0", reserve)...)
		p.try(item(1), failed)
		health := &p.scope(item(0), faults).health
		health.spent = 2 * reserve
		retry := p.start(t.Context(), item(0).after(Failed))
		p.try(item(0), served)
		equal(t, "down", health.down(clock.Now()), false)
		retry.want(t, "retry", ms, nil)
	})
}

func TestWideScopeBindsItsMembersAndThenEveryone(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/items/0", throttled)
		p.try(item(1), throttled)
		stranger := item(99)
		equal(t, "a stranger's wait", p.send(stranger), 0)
		equal(t, "a member waits", p.send(item(0)) > 0, true)
		p.answer(throttled, stranger)
		equal(t, "state once the trait has opened", p.scope(stranger, limits).controller.state != free, true)
		equal(t, "a stranger now waits", p.send(item(100)) > 0, true)
	})
}

func TestSuccessOfANewMemberEndsAHoldForThoseWaiting(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.hold("/items/0", time.Minute)
		newcomers := p.wave("/items/1", 3)
		p.answer(throttled, newcomers[1:]...)
		waiting := p.start(t.Context(), item(0))
		p.answer(served, newcomers[0])
		time.Sleep(longestProbe)
		equal(t, "admitted", waiting.ended(), true)
	})
}

func TestOpeningATraitDropsWhatItsMembersWereTold(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.hold("/items/0", time.Minute)
		p.try(item(1), throttled)
		p.try(item(2), throttled)
		equal(t, "a stranger waits under a second", p.send(item(99)) < time.Second, true)
	})
}

func TestOpeningATraitMeasuresAfreshFromAllTraffic(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.try(item(0), throttled)
		p.answer(served, p.wave("/items/99", 50)...)
		time.Sleep(5 * time.Second)
		var wave []*Call
		for id := range 20 {
			wave = append(wave, item(1+id))
			p.send(wave[id])
		}
		p.answer(throttled, wave...)
		p.sleepUntilAGapIsLeft(item(100))
		near(t, "wait", p.send(item(100)), limitGap)
	})
}

func TestFirstMeasureReachesBackOneWindowAtMost(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.try(get("/a"), served)
		time.Sleep(time.Hour)
		p.limit("/a", throttled)
		near(t, "wait", p.send(get("/a")), limitGap)
	})
}

func TestValueWithALimitOfItsOwnIsSplitOffForGood(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		for id := range 20 {
			p.try(item(id), throttled)
		}
		for range 5 {
			p.try(item(99), served)
			p.try(item(19).after(Throttled), throttled)
		}
		p.try(item(99), served)
		sixth := item(19).after(Throttled)
		p.send(sixth)
		p.scope(sixth, limits).controller.next = clock.Now().Add(time.Second)
		for range 3 {
			p.start(t.Context(), item(99))
		}
		last := p.start(t.Context(), item(19).after(Throttled))
		p.answer(throttled, sixth)
		last.want(t, "its call leaves the queue", ms, nil)
		equal(t, "scopes", p.paths(), "/items/* /items/*")
		equal(t, "the rest are slowed", p.scope(item(99), limits).controller.state != free, false)
		p.try(get("/others/19"), throttled)
		p.try(get("/items/19/parts/all"), throttled)
		equal(t, "width", p.scope(item(19), limits).pattern.Width(), 0)
	})
}

func TestClosingATraitFreesTheStrangersThatWait(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		for id := range 3 {
			p.try(item(id), failed)
		}
		p.spendBudget("/items/0")
		p.start(t.Context(), item(0).after(Failed))
		stranger := p.start(t.Context(), item(99).after(Failed))
		p.scope(item(0), faults).health.spent = 2 * reserve
		equal(t, "before", stranger.ended(), false)
		p.try(item(98), served)
		equal(t, "after", stranger.ended(), true)
	})
}

func TestMemberThatRecursFreesTheStrangersThatWait(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		for id := range 5 {
			p.try(item(id), throttled)
		}
		p.try(item(98), served)
		p.scope(item(0), limits).controller.next = clock.Now().Add(time.Second)
		p.start(t.Context(), item(4).after(Throttled))
		stranger := p.start(t.Context(), item(99))
		equal(t, "after a retry", stranger.ended(), false)
		p.start(t.Context(), item(4))
		equal(t, "after a new call", stranger.ended(), true)
	})
}

func TestStrangerThatIsServedWhileMembersAreLongRefusedIsApart(t *testing.T) {
	for name, tc := range map[string]struct {
		refusedFor time.Duration
		want       bool
	}{
		"long":    {3 * time.Second, false},
		"briefly": {ms, true},
	} {
		withClient(t, func(t *testing.T, p client) {
			p.limit("/items/0", throttled)
			p.try(item(1), throttled)
			p.refuseFor("/items/0", tc.refusedFor, throttled)
			p.try(item(99), served)
			p.try(item(2), throttled)
			p.try(item(3), throttled)
			equal(t, name+": opens", p.scope(item(0), limits).pattern.Open() != 0, tc.want)
		})
	}
}

func TestSuccessIsNoProofFromAMemberOrWhileMembersAreServed(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/items/0", throttled)
		p.try(item(1), throttled)
		p.refuseFor("/items/0", 3*time.Second, throttled)
		member := item(0)
		equal(t, "error", p.admit(within(t, ms), member), nil)
		p.answer(served, member)
		p.try(item(0), served)
		p.try(item(99), served)
		p.try(item(2), throttled)
		p.try(item(3), throttled)
		equal(t, "opens", p.scope(item(0), limits).pattern.Open() != 0, true)
	})
}

func TestNewcomerToABrokenScopeGetsAChance(t *testing.T) {
	for name, ids := range map[string][]int{"a new member": {1, 1}, "an opened trait": {1, 2}} {
		withClient(t, func(t *testing.T, p client) {
			p.answer(failed, p.wave("/items/0", reserve)...)
			p.try(item(ids[0]), failed)
			equal(t, name+": before", p.reasons(), "[/items/*: failing]")
			p.try(item(ids[1]), failed)
			equal(t, name+": after", p.reasons(), "")
		})
	}
}

func TestNewScopeCountsWhatWasInFlightUntilItEnds(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		earlier := p.wave("/a", 3)
		p.try(get("/a"), throttled)
		k := &p.scope(get("/a"), limits).controller
		equal(t, "inherited", k.meter.inFlight, 3)
		own, others := p.wave("/a", 1), p.wave("/b", 2)
		p.answer(served, others[0])
		equal(t, "after another route's", k.meter.inFlight, 4)
		p.answer(served, earlier[0])
		equal(t, "after an earlier one", k.meter.inFlight, 3)
		earlier[1].ticket.sent = clock.Now() // as if it had left just as the scope was made
		p.answer(served, earlier[1], earlier[2], others[1])
		equal(t, "after all but its own", k.meter.inFlight, 1)
		p.answer(served, own...)
		equal(t, "after all", k.meter.inFlight, 0)
	})
}

func TestAttemptsSentAsAScopeIsMadeAreCountedOutOnce(t *testing.T) {
	for path, inherited := range map[string]int{"/a": 1, "/b": 0} {
		withClient(t, func(t *testing.T, p client) {
			p.wave("/a", inherited)
			p.wave("/a", 1)[0].Done(&throttled)
			p.answer(served, p.wave(path, 1)...)
			equal(t, "in flight", p.scope(get("/a"), limits).controller.meter.inFlight, float64(inherited))
		})
	}
}

func TestAttemptThatEndsMakesRoomUnderACap(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		wave := p.wave("/a", 25)
		p.answer(throttled, wave[5:]...)
		sixth := p.start(t.Context(), get("/a"))
		equal(t, "admitted while five are in flight", sixth.ended(), false)
		wave[0].Done(&Outcome{})
		equal(t, "admitted after one has ended", sixth.ended(), true)
	})
}

func TestScopeIsForgottenLongAfterItsTrouble(t *testing.T) {
	for name, tc := range map[string]struct{ hold, keptFor time.Duration }{
		"no hold":        {0, forgetAfter},
		"a hold":         {time.Hour, time.Hour + forgetAfter},
		"a hold of days": {99 * time.Hour, 24*time.Hour + forgetAfter},
	} {
		withClient(t, func(t *testing.T, p client) {
			p.try(get("/a"), throttled)
			time.Sleep(time.Minute)
			p.try(get("/a"), left(0, tc.hold))
			p.answer(throttled, p.wave("/a", 1)...)
			time.Sleep(tc.keptFor - time.Second)
			p.try(get("/b"), served)
			equal(t, name+": before", p.paths(), "/a")
			time.Sleep(2 * time.Second)
			p.try(get("/b"), served)
			equal(t, name+": admitted at once after", p.AdmitAtOnce(get("/a")), true)
		})
	}
}

func TestStrangersTroubleDoesNotShortenAHold(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.hold("/items/0", time.Hour)
		p.try(item(1), throttled)
		time.Sleep(2 * forgetAfter)
		equal(t, "reasons", p.reasons(), "[/items/*: refused]")
	})
}

func TestScopeInWhichCallsWaitIsKeptAndShown(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.try(get("/a"), left(0, 99*time.Hour))
		patient := get("/a")
		patient.MaxHold = clock.Forever
		p.start(t.Context(), patient)
		time.Sleep(50 * time.Hour)
		p.try(get("/b"), served)
		equal(t, "reasons", p.reasons(), "[/a: allowance]")
	})
}

func TestFullShardDropsTheOldestScopeInWhichNoCallWaits(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.spendBudget("/a")
		p.start(t.Context(), get("/a").after(Failed))
		for service := 1; service < maxScopes; service++ {
			p.try(p.neighbour(service), failed)
		}
		p.try(p.neighbour(maxScopes), failed)
		for service := range maxScopes + 1 {
			equal(t, fmt.Sprint("kept ", service), p.scope(p.neighbour(service), faults) != nil, service != 1)
		}
	})
}

func TestAttemptsThatEndedUnseenTakeNoRoomUnderACap(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		wave := p.wave("/a", 25)
		p.answer(throttled, wave[5:]...)
		wave[0].shard.inFlight.Add(-4) // four ended without the lock, just as the scope was made
		wave[0].Done(&Outcome{})
		began := time.Now()
		p.wave("/a", 5)
		equal(t, "wait", time.Since(began), 0)
	})
}

func TestCallThatKeepsBeingRefusedDoesNotShareAnothersFault(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.spendBudget("/items/0")
		p.try(item(1), failed)
		c := item(99).refusedTwice()
		c.last = Busy
		equal(t, "wait", p.send(c), 0)
	})
}

func TestRefusalsThatAnnounceNoLimitShareAScope(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.try(get("/a"), throttled)
		p.try(get("/b"), Outcome{Kind: Throttled, Allowance: header.Quota{Limit: header.Absent}})
		equal(t, "scopes", p.paths(), "/*")
	})
}

func TestScopeCountsItsOwnAttemptOutWhileOthersAreInFlight(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.try(get("/a"), throttled)
		p.wave("/b", 2)
		p.try(get("/a"), served)
		equal(t, "in flight", p.scope(get("/a"), limits).controller.meter.inFlight, 0)
	})
}

func TestFullShardDropsNoScopeInWhichCallsWait(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		for service := range maxScopes + 1 {
			p.try(p.neighbour(service), left(0, time.Minute))
			p.start(t.Context(), p.neighbour(service))
		}
		equal(t, "scopes", len(p.Statuses()), maxScopes+1)
	})
}

func TestRefusalOfAnAttemptThatKeptNoPaceDoesNotChangeIt(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/items/0", throttled)
		p.try(item(0), served)
		before := p.Statuses()[0].Rate
		p.answer(throttled, p.wave("/items/1", 2)...) // the second makes it a member
		equal(t, "rate", p.Statuses()[0].Rate, before)
		equal(t, "the new member waits", p.send(item(1)) > 0, true)
	})
}
