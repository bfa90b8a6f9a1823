package pace

import (
	"fmt"
	"slices"
	"testing"
	"time"
)

func TestStatusSaysWhatAScopeIsHeldTo(t *testing.T) {
	for name, tc := range map[string]struct {
		trouble func(client)
		want    Status
		until   time.Duration
	}{
		"a rate":          {func(p client) { p.limit("/a", throttled) }, Status{Reason: "rate", Rate: 10 * (1 - margin)}, -1},
		"a cap":           {func(p client) { p.answer(throttled, p.wave("/a", 25)[5:]...) }, Status{Reason: "concurrency", MaxInFlight: 5}, -1},
		"an allowance":    {func(p client) { p.try(get("/a"), left(0, time.Minute)) }, Status{Reason: "allowance"}, time.Minute},
		"a hold":          {func(p client) { time.Sleep(time.Until(p.hold("/a", time.Minute)) - time.Second) }, Status{Reason: "refused"}, time.Second},
		"a hold, ended":   {func(p client) { p.hold("/a", time.Minute); time.Sleep(time.Minute) }, Status{Reason: "refused"}, 0},
		"a spent budget":  {func(p client) { p.spendBudget("/a") }, Status{Reason: "failing"}, shortestProbe},
		"an open circuit": {func(p client) { p.answer(failed, p.wave("/a", reserve)...) }, Status{Reason: "failing"}, shortestProbe},
	} {
		withClient(t, func(t *testing.T, p client) {
			tc.trouble(p)
			all := p.Statuses()
			if len(all) != 1 {
				t.Fatalf("%s: got %v", name, all)
			}
			got := all[0]
			equal(t, name, fmt.Sprint(got.Scope, got.Reason, got.MaxInFlight), fmt.Sprint("GET api.example /a", tc.want.Reason, tc.want.MaxInFlight))
			near(t, name+": rate", got.Rate, tc.want.Rate)
			if equal(t, name+": has no end", got.Until.IsZero(), tc.until < 0); tc.until >= 0 {
				near(t, name+": until", time.Until(got.Until), tc.until)
			}
		})
	}
}

func TestScopeThatHoldsNothingHasNoStatus(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.try(get("/a"), failed)
		p.try(get("/a"), throttled)
		equal(t, "after a little trouble", p.reasons(), "")
	})
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", throttled)
		time.Sleep(forgetAfter + time.Second)
		equal(t, "long after", p.reasons(), "")
	})
	withClient(t, func(t *testing.T, p client) {
		kept := p.capAt(5)
		time.Sleep(30 * ms)
		p.answer(served, kept...)
		p.wave("/a", 1)
		equal(t, "a cap that has climbed far above the load", p.reasons(), "")
		for p.start(t.Context(), get("/a")).ended() {
			continue
		}
		equal(t, "once the load has caught up", p.reasons(), "[/a: concurrency]")
	})
}

func TestStatusIsARateAgainOnceAnAttemptIsServed(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", throttled)
		p.refuseFor("/a", time.Second, throttled)
		p.try(get("/a"), served)
		equal(t, "reasons", p.reasons(), "[/a: rate]")
	})
}

func TestCallIsUntroubledUnlessPacedOrFailing(t *testing.T) {
	for name, tc := range map[string]struct {
		outcomes []Outcome
		want     bool
	}{
		"healthy":     {nil, true},
		"one refusal": {[]Outcome{throttled}, true},
		"paced":       {slices.Repeat([]Outcome{throttled}, convincing+1), false},
		"failing":     {[]Outcome{failed}, false},
		"recovered":   {[]Outcome{failed, served}, true},
	} {
		withClient(t, func(t *testing.T, p client) {
			for _, o := range tc.outcomes {
				p.try(get("/a"), o)
			}
			equal(t, name, p.wave("/a", 1)[0].Untroubled(), tc.want)
		})
	}
}
