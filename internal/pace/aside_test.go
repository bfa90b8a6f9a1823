package pace

import (
	"testing"
	"time"

	"github.com/retry/retry/internal/clock"
)

// aside admits a call to the path, and has it stand aside.
func (p client) aside(path string) *Call {
	c := p.wave(path, 1)[0]
	c.StandAside()
	return c
}

// capAt has the path /a refuse a wave of calls while it keeps this many, which it returns.
func (p client) capAt(slots int) []*Call {
	wave := p.wave("/a", slots+20)
	p.answer(throttled, wave[slots:]...)
	return wave[:slots]
}

func TestAttemptThatStandsAsideIsNotInFlight(t *testing.T) {
	for _, watched := range []bool{false, true} {
		withClient(t, func(t *testing.T, p client) {
			if watched {
				p.limit("/a", throttled)
			}
			c := p.aside("/a")
			equal(t, "in flight", c.shard.inFlight.Load(), 0)
			time.Sleep(ms)
			equal(t, "leaves", c.Resume(), true)
			equal(t, "in flight once it has left", c.shard.inFlight.Load(), 1)
			equal(t, "sent", c.ticket.sent, clock.Now())
			if watched {
				equal(t, "in flight in its scope", c.ticket.scope.controller.meter.inFlight, 1)
			}
		})
	}
}

func TestInheritedAttemptThatStandsAsideLeavesItsScopesCount(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		early := p.wave("/a", 1)[0]
		p.try(get("/a"), throttled)
		k := &p.scope(get("/a"), limits).controller
		early.StandAside()
		equal(t, "in flight", k.meter.inFlight, 0)
	})
}

func TestResumeSendsBackWhatWasAdmittedBeforeTheLimitWasKnown(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		early, elsewhere := p.aside("/a"), p.aside("/b")
		p.limit("/a", throttled)
		p.try(get("/a"), served)
		p.try(get("/a"), served)
		equal(t, "another route", elsewhere.Resume(), true)
		equal(t, "leaves", early.Resume(), false)
		equal(t, "in flight", early.shard.inFlight.Load(), 1)
		equal(t, "attempts that it has used", early.attempts, 0)
	})
}

func TestResumeSendsBackWhatARefusalHasOvertaken(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", throttled)
		forced := get("/a")
		equal(t, "error", p.admit(within(t, ms), forced), nil)
		forced.StandAside()
		first, second := p.aside("/a"), p.aside("/a")
		p.refuseFor("/a", time.Second, throttled)
		equal(t, "while refusals last", first.Resume(), false)
		equal(t, "one that cannot wait", forced.Resume() && forced.ticket.forced, true)
		p.try(get("/a"), served)
		time.Sleep(longestProbe)
		equal(t, "once a turn is free", second.Resume(), true)
	})
}

func TestRetryThatIsSentBackPaysTheBudgetOnce(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		retry := get("/a")
		p.try(retry, failed)
		p.send(retry)
		retry.StandAside()
		p.limit("/a", throttled)
		equal(t, "leaves", retry.Resume(), false)
		spent := p.scope(retry, faults).health.spent
		p.send(retry)
		equal(t, "spent", p.scope(get("/a"), faults).health.spent, spent)
	})
}

func TestResumeKeepsToACapThatWasLearnedMeanwhile(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		early := p.aside("/a")
		p.capAt(2)
		equal(t, "leaves", early.Resume(), false)
		equal(t, "needs Done", early.Admitted(), false)
	})
}

func TestAttemptThatStandsAsideKeepsItsPlaceUntilItEnds(t *testing.T) {
	for name, end := range map[string]func(*Call){
		"cancelled": func(c *Call) { c.Done(&Outcome{}) },
		"answered":  func(c *Call) { c.Resume(); c.Done(&served) },
	} {
		withClient(t, func(t *testing.T, p client) {
			p.try(get("/a"), left(1, time.Minute))
			last, next := p.aside("/a"), p.start(t.Context(), get("/a"))
			equal(t, name+": the next is admitted meanwhile", next.ended(), false)
			end(last)
			equal(t, name+": and afterwards", next.ended(), true)
			equal(t, name+": in flight", last.shard.inFlight.Load(), 1)
		})
	}
}

func TestPlaceIsGivenUpEvenIfItsScopeIsForgottenMeanwhile(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", throttled)
		c := p.wave("/a", 1)[0]
		sc := c.ticket.scope
		time.Sleep(2 * forgetAfter)
		p.try(get("/b"), served)
		c.StandAside()
		equal(t, "leaves", c.Resume(), true)
		equal(t, "places kept", sc.aside, 0)
	})
}

func TestResumeKeepsToAnAllowance(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.try(get("/a"), left(9, time.Minute))
		first, second := p.aside("/a"), p.aside("/a")
		p.try(get("/a"), left(1, time.Minute))
		equal(t, "the last that is allowed", first.Resume(), true)
		equal(t, "one too many", second.Resume(), false)
	})
}

func TestResumeSendsBackDuringAHoldUnlessThatIsTooLong(t *testing.T) {
	for hold, want := range map[time.Duration]bool{time.Minute: false, time.Hour: true} {
		withClient(t, func(t *testing.T, p client) {
			c := p.aside("/a")
			p.try(get("/a"), left(0, hold))
			time.Sleep(time.Second)
			equal(t, "leaves", c.Resume(), want)
		})
	}
}

func TestResumeLetsAProbeGoThatNoRefusalHasOvertaken(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", throttled)
		p.refuseFor("/a", time.Second, throttled)
		equal(t, "leaves", p.aside("/a").Resume(), true)
	})
}

func TestResumeLetsARetryGoThatCouldNotWait(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", throttled)
		c := get("/a").after(Throttled)
		equal(t, "error", p.admit(within(t, ms), c), nil)
		c.StandAside()
		p.refuseFor("/a", time.Second, throttled)
		equal(t, "leaves", c.Resume(), true)
	})
}

func TestResumeLetsAnAttemptGoInTheTurnThatItWasGiven(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", throttled)
		equal(t, "leaves", p.aside("/a").Resume(), true)
	})
}
