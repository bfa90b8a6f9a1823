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

type shared struct{ limit.Handle }

func (*shared) Wait(context.Context) error { return nil }

func TestOnlySelfHasARemote(t *testing.T) {
	type wrapper struct{ *shared }
	s := new(shared)
	s.Handle = limit.NewHandle(limit.Remote{Self: s})
	if limit.RemoteOf(s) == nil {
		t.Error("the limiter has no Remote")
	}
	for _, l := range []limit.Limiter{nil, (*shared)(nil), new(shared), wrapper{s}, retry.NewQuota(time.Hour, 1)} {
		if limit.RemoteOf(l) != nil {
			t.Errorf("%T has a Remote", l)
		}
	}
}
