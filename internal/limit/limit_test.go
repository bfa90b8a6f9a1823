package limit_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/limit"
	"github.com/retry/retry/internal/limit/limittest"
)

func TestQuotaConforms(t *testing.T) {
	subject := limittest.Subject{
		NewQuota:      func(d time.Duration, n int) retry.RateLimiter { return retry.NewQuota(d, n) },
		NewDailyQuota: func(n int, loc *time.Location) retry.RateLimiter { return retry.NewDailyQuota(n, loc) },
	}
	for name, run := range limittest.Cases {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { run(t, subject) })
		})
	}
}

type registered struct{ gate limit.Group }

func (*registered) Wait(context.Context) error { return nil }

func init() { limit.Register(func(r *registered) limit.Gate { return &r.gate }) }

func TestOnlyTheRegisteredTypeHasItsGate(t *testing.T) {
	type wrapper struct{ *registered }
	r := new(registered)
	if limit.GateOf(r) != &r.gate {
		t.Error("the limiter does not have its gate")
	}
	for _, l := range []limit.Limiter{nil, (*registered)(nil), new(registered), wrapper{r}, retry.NewQuota(time.Hour, 1)} {
		if limit.GateOf(l) == &r.gate {
			t.Errorf("%T has the gate of another", l)
		}
	}
}
