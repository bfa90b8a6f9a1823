package pace

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/url"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/header"
	"github.com/retry/retry/internal/limit"
)

// A client drives a Pacer as the retry loop does, on the fake clock.
type client struct {
	*Pacer
	t *testing.T
}

func withClient(t *testing.T, test func(*testing.T, client)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) { test(t, client{new(Pacer), t}) })
}

var (
	served    = Outcome{Kind: Served}
	failed    = Outcome{Kind: Failed}
	busy      = Outcome{Kind: Busy}
	throttled = Outcome{Kind: Throttled}
)

// left is a success that announces an allowance of 100.
func left(remaining float64, reset time.Duration) Outcome {
	return Outcome{Kind: Served, Allowance: header.Quota{Remaining: remaining, Limit: 100, Reset: reset}}
}

func get(path string) *Call {
	req := &http.Request{URL: &url.URL{Host: "api.example", Path: path}}
	return &Call{Host: req.URL.Host, Request: req, MaxHold: 2 * time.Minute, MaxBackoff: 2 * time.Second, Retries: 3}
}

func item(id int) *Call { return get(fmt.Sprint("/items/", id)) }

func (c *Call) withMaxWait(d time.Duration) *Call { c.MaxWait = d; return c }

// after makes the call's next attempt the retry of one that ended so.
func (c *Call) after(last Kind) *Call { c.attempts, c.last = 1, last; return c }

func (p client) admit(ctx context.Context, c *Call) error {
	if p.AdmitAtOnce(c) {
		return nil
	}
	return c.Admit(ctx)
}

// send admits the call, which must succeed, and returns how long that took.
func (p client) send(c *Call) time.Duration {
	p.t.Helper()
	began := time.Now()
	if err := p.admit(p.t.Context(), c); err != nil {
		p.t.Fatalf("not admitted: %v", err)
	}
	return time.Since(began)
}

// answer ends the attempts a millisecond later, and returns the last advice.
func (p client) answer(o Outcome, calls ...*Call) (advice Advice) {
	time.Sleep(ms)
	for _, c := range calls {
		advice = c.Done(&o)
	}
	time.Sleep(time.Nanosecond) // so that the next attempt is sent after this answer
	return advice
}

func (p client) try(c *Call, o Outcome) Advice {
	p.t.Helper()
	p.send(c)
	return p.answer(o, c)
}

// wave admits this many calls to the path.
func (p client) wave(path string, n int) (calls []*Call) {
	p.t.Helper()
	for range n {
		calls = append(calls, get(path))
		p.send(calls[len(calls)-1])
	}
	return calls
}

// limit has the path accept ten a second for four seconds, and then refuse a wave of twenty.
// That is too soon to pass for an incident. It returns a gap before the next turn.
func (p client) limit(path string, refusal Outcome) {
	p.answer(served, p.wave(path, 40)...)
	time.Sleep(4 * time.Second)
	p.answer(refusal, p.wave(path, 20)...)
	p.sleepUntilAGapIsLeft(get(path))
}

func (p client) sleepUntilAGapIsLeft(c *Call) {
	sc := p.scope(c, limits)
	time.Sleep(sc.opens().Sub(clock.Now()) - sc.controller.gap())
}

// limitGap is the gap between attempts after limit.
var limitGap = clock.Seconds(0.1 / (1 - margin))

// refuseFor refuses every attempt at the path for at least this long.
func (p client) refuseFor(path string, d time.Duration, refusal Outcome) {
	for began := time.Now(); time.Since(began) < d; {
		p.try(get(path), refusal)
	}
}

// hold has the server of a limited path name one end until it is believed, and returns that.
func (p client) hold(path string, d time.Duration) time.Time {
	p.limit(path, throttled)
	end := time.Now().Add(d)
	for c := get(path); p.scope(c, limits).heldUntil() == 0; c = get(path) {
		p.send(c)
		p.answer(Outcome{Kind: Throttled, Delay: time.Until(end) - ms}, c)
	}
	return end
}

// scope returns the scope that covers the call, or nil.
func (p client) scope(c *Call, about concern) *scope {
	if p.AdmitAtOnce(c) {
		c.Done(&Outcome{})
	}
	return c.covering(about)
}

// reasons returns the scopes that are holding calls, and why.
func (p client) reasons() (all string) {
	for _, s := range p.Statuses() {
		all += fmt.Sprintf("[%s: %s]", s.Scope[len("GET api.example "):], s.Reason)
	}
	return all
}

func TestHealthyServiceIsNeitherWatchedNorHashed(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		for _, c := range []*Call{get("/a"), {}, {Key: "job"}} {
			equal(t, "advice", p.try(c, left(99, time.Minute)), Advice{})
			equal(t, "admitted at once", p.AdmitAtOnce(c), true)
			equal(t, "traits", c.values, nil)
		}
	})
}

func TestHealthyServiceTakesNoLock(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		c := p.wave("/a", 1)[0]
		c.shard.mu.Lock()
		defer c.shard.mu.Unlock()
		c.StandAside()
		time.Sleep(time.Second)
		equal(t, "leaves", c.Resume(), true)
		equal(t, "it counts as sent", c.ticket.sent, clock.Now())
		equal(t, "statuses", p.reasons(), "")
		p.answer(served, c)
		equal(t, "admitted at once", p.AdmitAtOnce(c), true)
	})
}

func TestServicesDifferByHostAndKey(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", throttled)
		otherHost, otherKey := get("/a"), get("/a")
		otherHost.Host, otherKey.Key = "other.example", "tenant"
		equal(t, "another host", p.send(otherHost), 0)
		equal(t, "another key", p.send(otherKey), 0)
		near(t, "the same service", p.send(get("/a")), limitGap)
	})
}

func TestAbandonedAttemptEndsAndTeachesNothing(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", throttled)
		c := get("/a")
		p.try(c, throttled)
		p.send(c)
		c.Done(&Outcome{})
		equal(t, "admitted", c.Admitted(), false)
		equal(t, "in flight", c.shard.inFlight.Load(), 0)
		equal(t, "reasons", p.reasons(), "[/a: refused]")
	})
}

func TestRestartedCallIsNoRetry(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.spendBudget("/a")
		c := get("/a").after(Failed)
		c.Restart()
		equal(t, "wait", p.send(c), 0)
	})
}

func TestRefusalIsExcusedUnlessItMayBeAnOutage(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		equal(t, "a 429", p.try(get("/a"), throttled).Excused, true)
		equal(t, "a 503 before any success", p.try(get("/b"), busy).Excused, false)
		equal(t, "a failure", p.try(get("/b"), failed).Excused, false)
		equal(t, "a 503 after a failure", p.try(get("/b"), busy).Excused, false)
		slow := p.wave("/c", 1)
		equal(t, "a 503 while another is in flight", p.try(get("/b"), busy).Excused, true)
		time.Sleep(busyGrace)
		p.try(get("/c"), served)
		p.answer(served, slow...)
		equal(t, "a 503 soon after a success", p.try(get("/b"), busy).Excused, true)
		time.Sleep(busyGrace)
		equal(t, "a 503 long after", p.try(get("/b"), busy).Excused, false)
	})
}

func TestOnlyAServicesOwnSuccessExcusesIts503s(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		excused := func() bool {
			p.try(p.neighbour(1), served)
			return p.try(get("/b"), busy).Excused
		}
		p.try(get("/a"), served)
		p.try(get("/b"), busy)
		equal(t, "a success before the first 503", excused(), true)
		slow := p.wave("/a", 1)
		time.Sleep(2 * busyGrace)
		p.try(get("/a"), served)
		p.try(p.neighbour(1), served)
		p.answer(served, slow...)
		equal(t, "a later one", excused(), true)
		time.Sleep(2 * busyGrace)
		equal(t, "only the neighbour's", excused(), false)
	})
}

func TestScopeThatCameBackBeforeGetsLongerGrace(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", busy)
		time.Sleep(busyGrace)
		p.try(get("/a"), served)
		time.Sleep(2 * busyGrace)
		equal(t, "excused", p.try(get("/a"), busy).Excused, true)
	})
}

func TestOutageEndsThePace(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", busy)
		equal(t, "reasons under a limit", p.reasons(), "[/a: failing][/a: rate]")
		p.refuseFor("/a", busyGrace, busy)
		p.try(get("/a"), served)
		equal(t, "wait after an outage", p.send(get("/a"))+p.send(get("/a")), 0)
	})
}

func TestOutageOf503sCountsAsFailing(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		for range reserve {
			p.try(get("/a"), busy)
		}
		equal(t, "reasons", p.reasons(), "[/a: failing]")
	})
}

func TestCallersThatStartTogetherGetAGraceToBeServed(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		wave := p.wave("/a", 4)
		equal(t, "the first 503 is excused", p.answer(busy, wave[0]).Excused, true)
		time.Sleep(busyGrace / 2)
		equal(t, "one within the grace", p.answer(busy, wave[1]).Excused, true)
		time.Sleep(busyGrace / 2)
		equal(t, "one after it", p.answer(busy, wave[2]).Excused, false)
	})
}

func TestGraceRunsFromTheLastSuccessIfThereWasOneLately(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.wave("/poll", 1)
		p.try(get("/a"), failed)
		p.try(get("/a"), served)
		time.Sleep(busyGrace * 3 / 4)
		equal(t, "excused at first", p.try(get("/a"), busy).Excused, true)
		time.Sleep(busyGrace / 2)
		equal(t, "excused later", p.try(get("/a"), busy).Excused, false)
	})
}

func TestServerThatSays429MeansSomethingElseBy503(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", throttled)
		p.try(get("/a"), served)
		equal(t, "excused", p.try(get("/a"), busy).Excused, false)
		equal(t, "reasons", p.reasons(), "[/a: rate]")
	})
	withClient(t, func(t *testing.T, p client) {
		p.try(get("/a"), served)
		p.try(get("/a"), throttled)
		equal(t, "excused after a 429 that set no pace", p.try(get("/a"), busy).Excused, true)
	})
}

func TestAdviceSaysWhenAnAllowanceRefills(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		equal(t, "a window", p.try(get("/a"), left(40, time.Minute)).Refills, false)
		stated := left(39, time.Minute)
		stated.Allowance.Refills = true
		equal(t, "stated", p.try(get("/a"), stated).Refills, true)
		p.try(get("/a"), left(38, 2*time.Minute))
		equal(t, "a refusal after the reset has moved", p.try(get("/a"), throttled).Refills, true)
	})
}

func TestOtherProcessesAreToldToHoldOnlyWhileNothingIsServed(t *testing.T) {
	stated := Outcome{Kind: Throttled, Delay: time.Minute}
	withClient(t, func(t *testing.T, p client) {
		near(t, "a spent allowance", p.try(get("/a"), left(0, time.Minute)).Hold, time.Minute)
	})
	withClient(t, func(t *testing.T, p client) {
		equal(t, "one refusal", p.try(get("/a"), stated).Hold > 0, false)
		equal(t, "a second", p.try(get("/a"), stated).Hold, time.Minute)
		equal(t, "a failure", p.try(get("/a"), Outcome{Kind: Failed, Delay: time.Minute}).Hold > 0, false)
		p.try(get("/a"), stated)
		p.try(get("/b"), served)
		equal(t, "while another route is served", p.try(get("/a"), stated).Hold > 0, false)
	})
	withClient(t, func(t *testing.T, p client) {
		p.try(get("/a"), busy)
		equal(t, "503s in an outage", p.try(get("/a"), Outcome{Kind: Busy, Delay: time.Minute}).Hold > 0, false)
	})
	withClient(t, func(t *testing.T, p client) {
		end := p.hold("/a", time.Minute)
		c := get("/a")
		equal(t, "error", p.admit(within(t, ms), c), nil)
		near(t, "a believed hold", p.answer(throttled, c).Hold, time.Until(end))
	})
}

func TestResetStandsInForADelayOnlyIfAWindowIsSpent(t *testing.T) {
	for name, tc := range map[string]struct {
		allowance header.Quota
		delay     time.Duration
		held      bool
	}{
		"spent":             {header.Quota{}, 0, true},
		"not spent":         {header.Quota{Remaining: 1}, 0, false},
		"it refills":        {header.Quota{Refills: true}, 0, false},
		"a delay is stated": {header.Quota{}, time.Second, false},
	} {
		withClient(t, func(t *testing.T, p client) {
			p.limit("/a", throttled)
			end := time.Now().Add(time.Minute)
			for time.Until(end) > 50*time.Second {
				c := get("/a")
				p.send(c)
				if tc.allowance.Reset = time.Until(end); tc.allowance.Reset > rounding {
					p.answer(Outcome{Kind: Throttled, Delay: tc.delay, Allowance: tc.allowance}, c)
				}
			}
			equal(t, name+": the last call was held to the reset", time.Until(end) <= rounding, tc.held)
		})
	}
}

func TestEveryAttemptCountsOnceUnlessItWasAbandoned(t *testing.T) {
	for kind, want := range map[Kind]int{Unknown: 0, Served: 1, Expired: 1, Failed: 1, Busy: 1, Throttled: 1} {
		withClient(t, func(t *testing.T, p client) {
			c := get("/a")
			p.try(c, Outcome{Kind: kind})
			equal(t, "attempts", c.attempts, want)
		})
	}
}

func TestAttemptThatWasNotKnownToBelongIsMeasuredOnce(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		inherited := item(0)
		p.send(inherited)
		p.try(item(0), throttled)
		p.answer(served, inherited)
		p.try(item(0), served)
		p.try(item(1), throttled)
		p.try(item(1), throttled) // it joins the scope only as it is refused
		equal(t, "accepted", p.scope(item(0), limits).controller.meter.accepted(), 2)
	})
}

func TestAnyCallsLeaveNothingInFlight(t *testing.T) {
	for seed := range uint64(40) {
		withClient(t, func(t *testing.T, p client) {
			var callers sync.WaitGroup
			for caller := range uint64(8) {
				callers.Go(func() {
					random := rand.New(rand.NewPCG(seed, caller))
					for range 25 {
						p.callAtRandom(random, seed)
					}
				})
			}
			callers.Wait()
			c := item(0)
			p.scope(c, limits)
			equal(t, "in flight in the shard", c.shard.inFlight.Load(), 0)
			for _, sc := range c.shard.scopes {
				if sc.controller.meter.inFlight != 0 || sc.waiters.Len() != 0 || sc.opens() == clock.Never {
					t.Errorf("seed %d: %+v", seed, sc)
				}
			}
		})
	}
}

// callAtRandom makes up to three attempts. The seed picks how many ids and outcomes there are.
func (p client) callAtRandom(random *rand.Rand, seed uint64) {
	span := func() time.Duration { return []time.Duration{0, ms, 50 * ms, time.Second, time.Minute}[random.IntN(5)] }
	c := item(random.IntN(1 + int(seed*seed))).withMaxWait(span())
	ctx, cancel := context.WithTimeout(p.t.Context(), 100*span())
	defer cancel()
	for attempt := 0; attempt < 3 && p.admit(ctx, c) == nil; attempt++ {
		c.StandAside()
		time.Sleep(span() / 10)
		if c.Resume() {
			time.Sleep(span() / 10)
			outcomes := []Outcome{served, throttled, served, busy, failed, {}, {Kind: Throttled, Delay: span()}, left(float64(random.IntN(5)), span())}
			c.Done(&outcomes[random.Uint64N(2+seed%7)])
		}
	}
}

func TestRetryThatWorksIsRefunded(t *testing.T) {
	retriesEarned := func(c *Call) (n int) {
		withClient(t, func(_ *testing.T, p client) {
			p.send(c)
			p.spendBudget("/a")
			c.StandAside()
			c.Resume()
			p.answer(served, c)
			n = p.scope(c, faults).health.retries()
		})
		return n
	}
	first, late := retriesEarned(get("/a")), get("/a").after(Failed)
	equal(t, "a first retry", retriesEarned(get("/a").after(Failed)), first+1)
	late.attempts = 5
	equal(t, "a late one", retriesEarned(late), first+1)
}

func TestAttemptThatIsTakenOverIsEndedByItsNewOwnerAlone(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", throttled)
		outer, inner := p.wave("/a", 1)[0], new(Call)
		inner.TakeOver(outer)
		equal(t, "the old owner has it", outer.Admitted(), false)
		p.answer(throttled, inner)
		equal(t, "reasons", p.reasons(), "[/a: refused]")
	})
}

func TestCallWithMoreTimeThanThoseThatExpiredIsLetThrough(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		for range reserve {
			c := p.wave("/a", 1)[0]
			time.Sleep(100 * ms)
			p.answer(Outcome{Kind: Expired}, c)
		}
		p.start(within(t, 100*ms), get("/a").withMaxWait(ms)).want(t, "the probe", 0, nil)
		p.start(within(t, 100*ms), get("/a").withMaxWait(ms)).want(t, "as hasty", 0, limit.ErrOverloaded)
		p.start(within(t, time.Second), get("/a").withMaxWait(ms)).want(t, "patient", 0, nil)
	})
}

func TestHastyCallersDoNotOpenTheBreakerAtOnceOrForOthers(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.answer(Outcome{Kind: Expired}, p.wave("/a", 2*reserve)...)
		equal(t, "at once", p.reasons(), "")
		time.Sleep(time.Second)
		equal(t, "after a second", p.reasons(), "[/a: failing]")
	})
}

func TestLimitThatSays429EarnsIts503sNoGrace(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", throttled)
		p.try(get("/a"), served)
		time.Sleep(2 * busyGrace)
		equal(t, "excused", p.try(get("/a"), busy).Excused, false)
	})
}

func TestRetryOfA503GoesAlthoughItsScopeHasBeenForgotten(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		c := get("/a")
		p.try(c, busy)
		time.Sleep(2 * forgetAfter)
		p.try(get("/b"), throttled)
		equal(t, "wait", p.send(c), 0)
	})
}

func TestCapThatSays503HoldsBeforeTheFirstSlowAnswer(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.answer(busy, p.wave("/a", 5+reserve/2)[5:]...)
		equal(t, "reasons", p.reasons(), "[/a: concurrency]")
	})
}

func TestSlowSuccessDoesNotHideALaterOne(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.try(get("/a"), served)
		slow := p.wave("/a", 1)
		time.Sleep(2 * busyGrace)
		p.try(get("/a"), served)
		p.answer(served, slow...)
		equal(t, "excused", p.try(get("/a"), busy).Excused, true)
	})
}

func TestSuccessOfACallThatCouldNotWaitEndsTheRefusals(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", throttled)
		p.answer(served, p.wave("/a", 20)...)
		p.refuseFor("/a", 3*time.Second, throttled)
		forced := get("/a")
		equal(t, "error", p.admit(within(t, ms), forced), nil)
		p.answer(served, forced)
		equal(t, "reasons", p.reasons(), "[/a: rate]")
	})
}

func TestSuccessCountsAlthoughANeighboursWasSentLater(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		neighbour, slow := p.neighbour(1), p.wave("/a", 1)
		time.Sleep(time.Second)
		p.try(neighbour, served)
		p.answer(served, slow...)
		equal(t, "excused", p.try(get("/a"), busy).Excused, true)
	})
}

func TestCapThatSays503EndsIfNoAnswerComes(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		wave := p.wave("/a", 5+reserve/2)
		p.answer(busy, wave[5:]...)
		k := &p.scope(get("/a"), limits).controller
		p.answer(busy, wave[0])
		equal(t, "state at first", k.state, capped)
		time.Sleep(busyGrace)
		p.answer(busy, wave[1])
		equal(t, "state", k.state, free)
	})
}

func TestLongSteadyTrafficIsMeasuredWheneverItIsRefused(t *testing.T) {
	for waves := 1; waves < 40; waves++ {
		withClient(t, func(t *testing.T, p client) {
			for range waves {
				p.answer(served, p.wave("/a", 10)...)
				time.Sleep(10 * time.Second)
			}
			p.answer(throttled, p.wave("/a", 10)...)
			about(t, fmt.Sprint("rate after ", waves), p.Statuses()[0].Rate, 1)
		})
	}
}
