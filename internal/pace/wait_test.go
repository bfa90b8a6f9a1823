package pace

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/limit"
)

// An admission is a call that is waiting in a goroutine of its own.
type admission struct {
	done   chan struct{}
	waited time.Duration
	err    error
}

// start returns once the call has been admitted, or turned away, or is waiting.
func (p client) start(ctx context.Context, c *Call) *admission {
	a, began := &admission{done: make(chan struct{})}, time.Now()
	go func() {
		defer close(a.done)
		a.err = p.admit(ctx, c)
		a.waited = time.Since(began)
	}()
	synctest.Wait()
	return a
}

func (a *admission) ended() bool {
	synctest.Wait()
	select {
	case <-a.done:
		return true
	default:
		return false
	}
}

func (a *admission) want(t *testing.T, what string, wait time.Duration, err error) {
	t.Helper()
	<-a.done
	if !errors.Is(a.err, err) && (!errors.Is(err, errGaveUp) || !gaveUp(a.err)) {
		t.Errorf("%s: got error %v, want %v", what, a.err, err)
	}
	near(t, what+": wait", a.waited, wait)
}

// errGaveUp stands for the errors with which a Pacer ends a call's retries.
var errGaveUp = errors.New("no more retries")

func gaveUp(err error) bool {
	return err != nil && !errors.Is(err, limit.ErrOverloaded) && !errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, context.Canceled)
}

func within(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

// spendBudget has one call to the path fail until it has used all the retries.
func (p client) spendBudget(path string) {
	c := get(path)
	p.try(c, failed)
	for range reserve {
		p.send(c)
		c.Done(&failed)
	}
}

func TestCallsGoInOrderAtThePace(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", throttled)
		first, second := p.start(t.Context(), get("/a")), p.start(t.Context(), get("/a"))
		first.want(t, "first", limitGap, nil)
		second.want(t, "second", 2*limitGap, nil)
	})
}

func TestCancelledCallIsNotCountedAndLeavesItsTurn(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", throttled)
		ctx, cancel := context.WithCancel(t.Context())
		c := get("/a")
		first, second := p.start(ctx, c), p.start(t.Context(), get("/a"))
		cancel()
		first.want(t, "first", 0, context.Canceled)
		equal(t, "in flight", c.shard.inFlight.Load(), 0)
		second.want(t, "second", limitGap, nil)
	})
}

func TestSpentAllowanceHoldsCallsUnlessRefusalsHaveSetAPace(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.try(get("/a"), left(0, time.Minute))
		near(t, "with no refusals", p.send(get("/a")), time.Minute)
	})
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", throttled)
		p.try(get("/a"), left(0, time.Minute))
		equal(t, "paced, it waits less than a second", p.send(get("/a")) < time.Second, true)
	})
}

func TestWhichRetriesPayTheBudget(t *testing.T) {
	for name, tc := range map[string]struct {
		last     Kind
		served   int
		refusals Outcome
		refused  int
		pays     bool
	}{
		"of a failure":           {Failed, 50, busy, 20, true},
		"of a 429":               {Throttled, 0, throttled, 0, false},
		"of a 503 in an outage":  {Busy, 0, busy, 0, true},
		"of a 503 while serving": {Busy, 50, busy, 1, false},
		"of a 503 that is paced": {Busy, 50, busy, 20, false},
		"of a 503 beside 429s":   {Busy, 50, throttled, 20, true},
	} {
		withClient(t, func(t *testing.T, p client) {
			p.answer(served, p.wave("/a", tc.served)...)
			refused := p.wave("/a", tc.refused)
			p.spendBudget("/a")
			for _, c := range refused {
				c.Done(&tc.refusals)
			}
			p.scope(get("/a"), faults).health.spent = reserve // 429s have earned some back
			equal(t, name, p.send(get("/a").after(tc.last)) > shortestProbe/2, tc.pays)
		})
	}
}

func TestSuccessLetsAWaitingRetryGo(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.spendBudget("/a")
		retry := p.start(t.Context(), get("/a").after(Failed))
		p.try(get("/a"), served)
		retry.want(t, "retry", ms, nil)
	})
}

func TestHowLongARetryWaitsForTheBudget(t *testing.T) {
	for name, tc := range map[string]struct {
		change           func(client, *Call)
		deadline, waited time.Duration
	}{
		"its longest backoff":     {func(client, *Call) {}, time.Hour, 2 * time.Second},
		"less what it has waited": {func(_ client, c *Call) { c.waited = time.Second }, time.Hour, time.Second},
		"half its deadline":       {func(client, *Call) {}, time.Second, 500 * ms},
		"its MaxWait":             {func(_ client, c *Call) { c.MaxWait = time.Second }, time.Hour, time.Second},
		"with no end of retries":  {func(_ client, c *Call) { c.MaxBackoff = clock.Forever }, time.Hour, 30 * time.Minute},
		"a 503 in an outage":      {func(_ client, c *Call) { c.last = Busy }, time.Hour, 2 * time.Second},
		"a failure while serving": {func(p client, _ *Call) { p.try(get("/b"), served) }, time.Hour, 2 * time.Second},
	} {
		withClient(t, func(t *testing.T, p client) {
			p.spendBudget("/a")
			c := get("/a").after(Failed)
			p.scope(c, faults).health.probedAt = clock.Now().Add(time.Hour) // as if others took every probe
			tc.change(p, c)
			p.start(within(t, tc.deadline), c).want(t, name, tc.waited, errGaveUp)
		})
	}
}

func TestMaxWaitSendsOnlyProbesToAServiceThatIsDown(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.answer(failed, p.wave("/a", reserve)...)
		equal(t, "with no MaxWait", p.send(get("/a")), 0)
		err := p.admit(t.Context(), get("/a").withMaxWait(time.Hour))
		equal(t, "error", err.Error(), "retry: overloaded: the call would be held for 250ms, past MaxWait")
		time.Sleep(shortestProbe)
		p.start(t.Context(), get("/a").withMaxWait(ms)).want(t, "the probe", 0, nil)
		p.start(t.Context(), get("/a").withMaxWait(ms)).want(t, "the next", 0, limit.ErrOverloaded)
	})
}

func TestProbeGoesToAnotherRequestThanTheLastIfThereIsOne(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		began := time.Now()
		for id := range 2 * reserve {
			p.try(item(id), failed)
		}
		time.Sleep(shortestProbe)
		p.start(t.Context(), item(0).withMaxWait(ms)).want(t, "the first probe", 0, nil)
		time.Sleep(breakerShare * time.Since(began))
		p.start(t.Context(), item(0).withMaxWait(ms)).want(t, "the same request", 0, limit.ErrOverloaded)
		p.start(t.Context(), item(1).withMaxWait(ms)).want(t, "another", 0, nil)
	})
}

func TestCallWithFarMoreTimeThanTheLastProbeIsAProbeToo(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.answer(failed, p.wave("/a", reserve)...)
		time.Sleep(shortestProbe)
		p.start(within(t, time.Second), get("/a").withMaxWait(ms)).want(t, "the probe", 0, nil)
		p.start(within(t, 2*time.Second), get("/a").withMaxWait(ms)).want(t, "a little more", 0, limit.ErrOverloaded)
		p.start(within(t, 3*time.Second), get("/a").withMaxWait(ms)).want(t, "far more", 0, nil)
	})
}

func TestMaxWaitShedsOnArrivalWhatWouldWaitLonger(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", throttled)
		first := p.start(t.Context(), get("/a").withMaxWait(150*ms))
		var wait limit.Overloaded
		errors.As(p.admit(t.Context(), get("/a").withMaxWait(150*ms)), &wait)
		near(t, "the wait that it was spared", time.Duration(wait), 2*limitGap)
		first.want(t, "first", limitGap, nil)
	})
}

func TestMaxWaitCoversAllOfACallsAttempts(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", throttled)
		c := get("/a").withMaxWait(150 * ms)
		p.try(c, served)
		p.start(t.Context(), c).want(t, "a second wait", 0, limit.ErrOverloaded)
		time.Sleep(time.Second)
		c.waited = time.Hour
		p.start(t.Context(), c).want(t, "no wait at all", 0, nil)
	})
}

func TestMaxWaitEndsAWaitThatGrew(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		wave := p.wave("/a", 25)
		p.answer(throttled, wave[5:]...)
		maxWait := p.scope(get("/a"), limits).opens().Sub(clock.Now()) + ms
		p.start(t.Context(), get("/a"))
		p.start(t.Context(), get("/a").withMaxWait(maxWait)).want(t, "behind another", maxWait, limit.ErrOverloaded)
	})
}

func TestPaceOnWeakEvidenceLetsGoRatherThanShed(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		time.Sleep(time.Second)
		p.try(get("/a"), served)
		time.Sleep(time.Second)
		p.answer(throttled, p.wave("/a", convincing+1)...)
		waiting := p.start(t.Context(), get("/a"))
		equal(t, "a patient call waits", waiting.ended(), false)
		impatient := get("/a").withMaxWait(ms)
		p.start(t.Context(), impatient).want(t, "impatient", 0, nil)
		waiting.want(t, "patient", 0, nil)
		equal(t, "in flight", p.scope(impatient, limits).controller.meter.inFlight, 2)
	})
}

func TestAttemptWithNoTimeToWaitGoesAtOnce(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", throttled)
		p.start(within(t, 50*ms), get("/a")).want(t, "a near deadline", 0, nil)
	})
	for name, slow := range map[string]func(*controller){
		"slow answers":  func(k *controller) { k.answerTime = time.Second },
		"slow refusals": func(k *controller) { k.refusalTime = time.Second },
	} {
		withClient(t, func(t *testing.T, p client) {
			p.limit("/a", throttled)
			slow(&p.scope(get("/a"), limits).controller)
			p.start(within(t, 2*time.Second), get("/a")).want(t, name, 0, nil)
		})
	}
}

func TestAttemptWhoseTurnMovesGoesJustBeforeItsDeadline(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", throttled)
		probe := p.wave("/a", 1)
		waiting := p.start(within(t, 130*ms), get("/a"))
		p.answer(throttled, probe...)
		waiting.want(t, "call", 128*ms, nil)
	})
}

func TestRetryThatCannotWaitPaysOrFails(t *testing.T) {
	retry := func(p client, leaveIn time.Duration) error {
		c := get("/a").after(Throttled)
		c.StartBy = clock.Now().Add(leaveIn)
		return p.admit(p.t.Context(), c)
	}
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", throttled)
		for range reserve {
			equal(t, "within the budget", retry(p, ms), nil)
		}
		equal(t, "beyond it", retry(p, ms), limit.ErrDeadline)
		p.start(within(t, ms), get("/a")).want(t, "a first attempt", 0, nil)
		p.answer(served, p.wave("/a", 6)...)
		equal(t, "after a few successes", retry(p, ms), nil)
	})
	withClient(t, func(t *testing.T, p client) {
		p.hold("/a", time.Minute)
		equal(t, "during a hold", retry(p, time.Second), limit.ErrDeadline)
	})
}

func TestCallsThatCannotWaitCountAsQueuedForAWhile(t *testing.T) {
	for name, tc := range map[string]struct {
		calls int
		pause time.Duration
		waits bool
	}{
		"soon after many":  {100, 500 * ms, false},
		"later":            {100, 1100 * ms, true},
		"soon after a few": {11, 500 * ms, true},
	} {
		withClient(t, func(t *testing.T, p client) {
			p.limit("/a", throttled)
			for range tc.calls {
				p.start(within(t, time.Second), get("/a"))
			}
			p.start(within(t, ms), get("/a"))
			time.Sleep(tc.pause)
			p.start(t.Context(), get("/a")) // takes the turn, if one is free
			equal(t, name, !p.start(within(t, time.Second), get("/a")).ended(), tc.waits)
		})
	}
}

func TestRetryMustLeaveByTheEarlierOfItsTwoLimits(t *testing.T) {
	for deadline, startIn := range map[time.Duration]time.Duration{time.Second: time.Hour, time.Hour: time.Second} {
		withClient(t, func(t *testing.T, p client) {
			p.hold("/a", time.Minute)
			c := get("/a").after(Throttled)
			c.StartBy = clock.Now().Add(startIn)
			equal(t, "error", p.admit(within(t, deadline), c), limit.ErrDeadline)
		})
	}
}

func TestAttemptWhoseTurnHasComeIsNotForcedByItsDeadline(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", throttled)
		time.Sleep(time.Second)
		p.start(within(t, ms), get("/a")).want(t, "first", 0, nil)
		near(t, "the next waits a gap", p.send(get("/a")), limitGap-timerSlack)
	})
}

func TestHoldPastMaxHoldEndsRetriesAndTricklesFirstAttempts(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.hold("/a", time.Hour)
		p.start(t.Context(), get("/a").after(Throttled)).want(t, "a retry", 0, errGaveUp)
		p.send(get("/a"))
		near(t, "a first attempt", p.send(get("/a")), trickleGap)
		var wait limit.Overloaded
		errors.As(p.admit(t.Context(), get("/a").withMaxWait(time.Second)), &wait)
		near(t, "the wait that is reported", time.Duration(wait), time.Hour)
		near(t, "a probe under MaxWait", p.send(get("/a").withMaxWait(time.Minute)), longestProbe)
	})
}

func TestRetryThatIsWaitingEndsWhenTheScopeCloses(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.try(get("/a"), left(1, time.Minute))
		last := p.wave("/a", 1)
		retry := p.start(t.Context(), get("/a").after(Throttled))
		p.scope(get("/a"), limits).countdown.end = clock.Now().Add(time.Hour)
		p.answer(left(0, time.Hour), last...)
		retry.want(t, "retry", ms, errGaveUp)
	})
}

func TestCallDoesNotWaitOutAHoldBehindMorePatientOnes(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.hold("/a", time.Minute)
		p.start(t.Context(), get("/a"))
		c := get("/a")
		c.MaxHold = time.Second
		equal(t, "waits under a second", p.send(c) < time.Second, true)
		time.Sleep(time.Second)
		c = get("/a")
		c.MaxHold = time.Second
		p.start(within(t, 150*ms), c).want(t, "with a deadline", 148*ms, nil)
	})
}

func TestScopeThatIsServedOrNotSlowedIsNotClosed(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		for range convincing {
			time.Sleep(time.Minute)
			p.try(get("/a"), throttled)
		}
		p.start(t.Context(), get("/a").after(Throttled)).want(t, "a few refusals far apart", 0, nil)
	})
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", throttled)
		p.try(get("/a"), served)
		equal(t, "served again", p.admit(t.Context(), get("/a").after(Throttled)), nil)
	})
}

func TestHowLongRefusalsLastBeforeRetriesEnd(t *testing.T) {
	for name, tc := range map[string]struct{ backoff, delay, want time.Duration }{
		"a window":            {time.Second, 0, longestWindow},
		"long backoffs":       {time.Minute, 0, 3 * time.Minute},
		"long delays":         {time.Second, time.Minute, 3 * time.Minute},
		"delays past MaxHold": {time.Second, time.Hour, 6 * time.Minute},
	} {
		withClient(t, func(t *testing.T, p client) {
			began, c := time.Now(), get("/a")
			c.MaxBackoff = tc.backoff
			for time.Since(began) < time.Hour && p.admit(t.Context(), c) == nil {
				p.answer(throttled, c)
				c.lastDelay = tc.delay
			}
			if got := time.Since(began); got < tc.want || got > tc.want+longestProbe+time.Second {
				t.Errorf("%s: retries ended after %v, want %v", name, got, tc.want)
			}
		})
	}
}

// refusedTwice makes the call one that keeps being refused.
func (c *Call) refusedTwice() *Call { c.attempts, c.last = 2, Throttled; return c }

func TestCallThatKeepsBeingRefusedWaitsWhateverItsTraits(t *testing.T) {
	failedTwice := item(99).refusedTwice()
	failedTwice.last = Failed
	for name, tc := range map[string]struct {
		call  *Call
		waits bool
	}{
		"refused twice": {item(99).refusedTwice(), true},
		"refused once":  {item(99).after(Throttled), false},
		"failed twice":  {failedTwice, false},
	} {
		withClient(t, func(t *testing.T, p client) {
			p.limit("/items/0", throttled)
			p.try(item(1), throttled)
			equal(t, name, p.send(tc.call) > 0, tc.waits)
		})
	}
}

func TestCallThatKeepsBeingRefusedGoesJustAfterAnothersAnswer(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.try(get("/a"), throttled)
		p.try(get("/b"), served)
		time.Sleep(time.Second)
		equal(t, "with nothing in flight", p.send(get("/a").refusedTwice()), 0)
		others := p.wave("/b", 2)
		equal(t, "refused only once", p.send(get("/a").after(Throttled)), 0)
		p.try(get("/b"), served)
		time.Sleep(time.Second)
		starved := p.start(t.Context(), get("/a").refusedTwice())
		time.Sleep(time.Second)
		p.answer(served, others[0])
		starved.want(t, "after an answer", time.Second, nil)
		time.Sleep(time.Second)
		near(t, "when none comes", p.send(get("/a").refusedTwice()), longestProbe/2)
	})
}

func TestCallThatKeepsBeingRefusedNeedsOnlyItsTurnInAPaceThatMoves(t *testing.T) {
	for last, moves := range map[Kind]bool{Served: true, Throttled: false} {
		withClient(t, func(t *testing.T, p client) {
			p.limit("/a", throttled)
			p.wave("/b", 1)
			p.try(get("/a"), served)
			p.try(get("/a"), Outcome{Kind: last})
			equal(t, "goes soon", p.send(get("/a").refusedTwice()) < time.Second, moves)
		})
	}
}

func TestCallThatKeepsBeingRefusedNeedsRoomAlthoughOthersAreServed(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.try(get("/a"), throttled)
		p.try(get("/a"), served)
		other := p.wave("/a", 1)
		time.Sleep(time.Second)
		starved := p.start(t.Context(), get("/a").refusedTwice())
		p.answer(served, other...)
		starved.want(t, "call", ms, nil)
	})
}

func TestCallThatKeepsBeingRefusedStillWaitsOutAHold(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		end := p.hold("/a", time.Minute)
		p.wave("/b", 1)
		p.try(get("/b"), served)
		time.Sleep(time.Second)
		p.send(get("/a").refusedTwice())
		equal(t, "it went early", time.Now().Before(end), false)
	})
}

func TestRetryPaysTheBudgetIfIts503ProvesAnOutageWhileItWaitsForATurn(t *testing.T) {
	for waits, want := range map[time.Duration]int{busyGrace / 2: reserve, busyGrace: reserve - 1} {
		withClient(t, func(t *testing.T, p client) {
			wave := p.wave("/a", 25)
			p.answer(busy, wave...)
			p.scope(wave[0], limits).controller.next = clock.Now().Add(waits)
			p.send(wave[0])
			equal(t, "retries left", p.scope(get("/a"), faults).health.retries(), want)
		})
	}
}

func TestNearDeadlineDoesNotEndAPaceOnWeakEvidence(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.try(get("/a"), served)
		time.Sleep(time.Second)
		p.answer(throttled, p.wave("/a", convincing+1)...)
		p.start(within(t, ms), get("/a")).want(t, "call", 0, nil)
		equal(t, "reasons", p.reasons(), "[/a: rate]")
	})
}

func TestMaxWaitShedsWhileAnAllowanceIsSpent(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.try(get("/a"), left(0, time.Minute))
		p.start(t.Context(), get("/a").withMaxWait(time.Second)).want(t, "call", 0, limit.ErrOverloaded)
	})
}

func TestCallWhoseWaitGrewPastMaxWaitIsToldTheNewWait(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", throttled)
		probe, maxWait := p.wave("/a", 1), limitGap+ms
		waiting := p.start(t.Context(), get("/a").withMaxWait(maxWait))
		p.answer(throttled, probe...)
		waiting.want(t, "call", maxWait, limit.ErrOverloaded)
		var wait limit.Overloaded
		errors.As(waiting.err, &wait)
		equal(t, "it is over MaxWait", time.Duration(wait) > maxWait, true)
	})
}

func TestCallThatKeepsBeingRefusedNeedsRoomOnlyIfOthersWereServedSinceItWasSent(t *testing.T) {
	for othersServed, want := range map[int]time.Duration{0: 0, 1: longestProbe / 2} {
		withClient(t, func(t *testing.T, p client) {
			p.wave("/poll", 1)
			c := get("/a")
			p.try(c, throttled)
			p.try(get("/a"), served)
			p.try(c, throttled)
			p.answer(served, p.wave("/a", othersServed)...)
			time.Sleep(time.Second)
			equal(t, "wait", p.send(c), want)
		})
	}
}

func TestCallThatWaitsForRoomHoldsUpNoOtherInAFreeScope(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.wave("/poll", 1)
		c := get("/a")
		p.try(c, throttled)
		p.try(c, throttled)
		p.try(get("/a"), served)
		time.Sleep(time.Second)
		equal(t, "it waits", p.start(t.Context(), c).ended(), false)
		equal(t, "a new call's wait", p.send(get("/a")), 0)
	})
}

func TestIdleTimeAfterARefusalDoesNotCloseTheScope(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.try(get("/a"), throttled) // its caller gives up
		time.Sleep(5 * time.Minute)
		wave := p.wave("/a", 25)
		p.answer(throttled, wave[5:]...) // five are being served, slowly
		time.Sleep(time.Second)
		equal(t, "the first retry", p.admit(t.Context(), wave[5]), nil)
	})
}

func TestCallThatWaitsForRoomKeepsItsPlaceWhileRefusalsLast(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", throttled)
		p.wave("/b", 1)
		p.try(get("/a"), served)
		p.try(get("/a"), throttled)
		time.Sleep(time.Second)
		starved := p.start(t.Context(), get("/a").refusedTwice())
		p.start(t.Context(), get("/a"))
		p.answer(Outcome{}, p.wave("/b", 1)...) // it looks again, with another behind it
		starved.want(t, "call", longestProbe/2, nil)
	})
}

func TestNewcomerHasItsOwnPatienceIfOthersWereServed(t *testing.T) {
	for _, othersServed := range []bool{false, true} {
		withClient(t, func(t *testing.T, p client) {
			p.limit("/items/0", throttled)
			p.refuseFor("/items/0", 3*time.Minute, throttled)
			if othersServed {
				p.try(get("/other"), served)
			}
			newcomer, member := item(1), item(0)
			p.try(newcomer, throttled)
			p.try(member, throttled)
			sc := p.scope(item(0), limits)
			equal(t, "closed to the newcomer", newcomer.closed(sc), !othersServed)
			equal(t, "closed to a member", member.closed(sc), true)
		})
	}
}

func TestCallUnderACapExpectsAnAnswerToFreeASlot(t *testing.T) {
	for _, tc := range []struct {
		name    string
		prepare func(*controller)
		maxWait time.Duration
		waits   bool
	}{
		{"the cap is full", func(*controller) {}, time.Second, true},
		{"it has too little time", func(*controller) {}, 100 * ms, false},
		{"the service is closed", func(k *controller) { k.refusingSince = k.lastRefused.Add(-time.Hour) }, time.Second, false},
	} {
		withClient(t, func(t *testing.T, p client) {
			p.capAt(2)
			k := &p.scope(get("/a"), limits).controller
			k.answerTime, k.calm, k.lastSent = time.Second, 60, clock.Now()
			tc.prepare(k)
			equal(t, tc.name, !p.start(t.Context(), get("/a").withMaxWait(tc.maxWait)).ended(), tc.waits)
		})
	}
}

func TestCallUnderACapWithRoomNeedsNoTime(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		kept := p.capAt(2)
		time.Sleep(time.Second)
		p.answer(served, kept...)
		c := get("/a")
		equal(t, "error", p.admit(within(t, 2100*ms), c), nil)
		equal(t, "forced", c.ticket.forced, false)
	})
}
