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

// capAt has the path refuse a wave of calls while it keeps this many, which it returns.
func (p client) capAt(path string, slots int) []*Call {
	wave := p.wave(path, slots+20)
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
			equal(t, "needs Done", c.Admitted(), false)
			equal(t, "in flight", c.shard.inFlight.Load(), 0)
			time.Sleep(ms)
			equal(t, "leaves", c.Leave(), true)
			equal(t, "in flight once it has left", c.shard.inFlight.Load(), 1)
			equal(t, "sent", c.ticket.sent, clock.Now())
			if watched {
				equal(t, "in flight in its scope", c.ticket.scope.controller.meter.inFlight, 1)
			}
		})
	}
}

func TestLeaveSendsBackWhatWasAdmittedBeforeTheLimitWasKnown(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		early, elsewhere := p.aside("/a"), p.aside("/b")
		p.limit("/a", throttled)
		p.try(get("/a"), served)
		p.try(get("/a"), served)
		equal(t, "another route", elsewhere.Leave(), true)
		equal(t, "leaves", early.Leave(), false)
		equal(t, "in flight", early.shard.inFlight.Load(), 1)
		equal(t, "attempts that it has used", early.attempts, 0)
	})
}

func TestLeaveSendsBackWhatARefusalHasOvertaken(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", throttled)
		forced := get("/a")
		equal(t, "error", p.admit(within(t, ms), forced), nil)
		forced.StandAside()
		first, second := p.aside("/a"), p.aside("/a")
		p.refuseFor("/a", time.Second, throttled)
		equal(t, "while refusals last", first.Leave(), false)
		equal(t, "one that cannot wait", forced.Leave() && forced.ticket.forced, true)
		p.try(get("/a"), served)
		time.Sleep(longestProbe)
		equal(t, "once a turn is free", second.Leave(), true)
	})
}

func TestRetryThatIsSentBackPaysTheBudgetOnce(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		retry := get("/a")
		p.try(retry, failed)
		p.send(retry)
		retry.StandAside()
		p.limit("/a", throttled)
		equal(t, "leaves", retry.Leave(), false)
		spent := p.scope(retry, faults).health.spent
		p.send(retry)
		equal(t, "spent", p.scope(get("/a"), faults).health.spent, spent)
	})
}

func TestLeaveKeepsToACap(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		kept := p.capAt("/a", 2)
		time.Sleep(roundTrips * ms)
		p.answer(served, kept...)
		first, second, third := p.aside("/a"), p.aside("/a"), p.aside("/a")
		equal(t, "those that fit", first.Leave() && second.Leave(), true)
		equal(t, "one too many", third.Leave(), false)
	})
}

func TestLeaveKeepsToAnAllowance(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.try(get("/a"), left(1, time.Minute))
		first, second := p.aside("/a"), p.aside("/a")
		equal(t, "the last that is allowed", first.Leave(), true)
		equal(t, "one too many", second.Leave(), false)
	})
}

func TestLeaveSendsBackDuringAHoldUnlessThatIsTooLong(t *testing.T) {
	for hold, want := range map[time.Duration]bool{time.Minute: false, time.Hour: true} {
		withClient(t, func(t *testing.T, p client) {
			c := p.aside("/a")
			p.try(get("/a"), left(0, hold))
			time.Sleep(time.Second)
			equal(t, "leaves", c.Leave(), want)
		})
	}
}

func TestLeaveLetsAProbeGoThatNoRefusalHasOvertaken(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", throttled)
		p.refuseFor("/a", time.Second, throttled)
		equal(t, "leaves", p.aside("/a").Leave(), true)
	})
}

func TestLeaveLetsARetryGoThatCouldNotWait(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", throttled)
		c := get("/a").after(Throttled)
		equal(t, "error", p.admit(within(t, ms), c), nil)
		c.StandAside()
		p.refuseFor("/a", time.Second, throttled)
		equal(t, "leaves", c.Leave(), true)
	})
}

func TestLeaveLetsAnAttemptGoInTheTurnThatItWasGiven(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", throttled)
		equal(t, "leaves", p.aside("/a").Leave(), true)
	})
}
