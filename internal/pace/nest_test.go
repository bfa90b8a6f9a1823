package pace

import (
	"testing"
	"time"
)

func TestMovedAttemptIsEndedByItsNewCall(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", throttled)
		from, to := p.wave("/a", 1)[0], get("/a")
		from.MoveTo(to)
		equal(t, "the first is admitted", from.Admitted(), false)
		near(t, "waited", to.waited, limitGap)
		p.Abandon(to)
		equal(t, "in flight", p.scope(to, limits).controller.inFlight, 0)
	})
}

func TestInnerCallKeepsOnlyTheTurnOrProbeThatItWouldNeed(t *testing.T) {
	limited := func(p client) { p.limit("/a", throttled) }
	down := func(p client) { p.answer(failed, p.wave("/a", reserve)...) }
	for name, tc := range map[string]struct {
		trouble      func(client)
		outer, inner string
		keeps        bool
	}{
		"no trouble":                {func(client) {}, "/a", "/b", true},
		"the same limit":            {limited, "/a", "/a", true},
		"only the outer's limit":    {limited, "/a", "/b", false},
		"only the inner's limit":    {limited, "/b", "/a", false},
		"neither's limit":           {limited, "/b", "/b", false},
		"the same outage":           {down, "/a", "/a", true},
		"only the inner's outage":   {down, "/b", "/a", false},
		"a fault that is no outage": {func(p client) { p.try(get("/a"), failed) }, "/a", "/a", false},
	} {
		withClient(t, func(t *testing.T, p client) {
			tc.trouble(p)
			time.Sleep(time.Second)
			outer, inner := p.wave(tc.outer, 1)[0], get(tc.inner)
			p.TakeOver(inner, outer)
			equal(t, name, inner.Admitted(), tc.keeps)
			equal(t, name+": in flight", inner.shard.inFlight.Load(), int64(one(tc.keeps)))
		})
	}
}

func TestWithdrawnAttemptLeavesTheMeter(t *testing.T) {
	withClient(t, func(t *testing.T, p client) {
		p.limit("/a", throttled)
		outer := p.wave("/a", 1)[0]
		m := &p.scope(outer, limits).controller.meter
		before := m.accepted
		p.TakeOver(get("/b"), outer)
		equal(t, "accepted", m.accepted, before-1)
	})
}
