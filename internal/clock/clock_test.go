package clock

import (
	"context"
	"errors"
	"math"
	"testing"
	"testing/synctest"
	"time"
)

func TestArithmeticSaturates(t *testing.T) {
	for i, tt := range []struct{ got, want time.Duration }{
		{Instant(1).Add(2).Sub(0), 3},
		{Instant(5).Add(-2).Sub(0), 3},
		{Instant(1).Add(Forever).Sub(Never), 0},
		{Never.Add(Forever).Sub(Never), 0},
		{Seconds(0.34), 340 * time.Millisecond},
		{Seconds(9223372037), Forever},
		{Seconds(math.Inf(1)), Forever},
		{Left(context.Background()), Forever},
	} {
		if tt.got != tt.want {
			t.Errorf("case %d: got %v, want %v", i, tt.got, tt.want)
		}
	}
}

func TestSleep(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began := Now()
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		if began <= 0 || Left(ctx) != time.Minute {
			t.Fatalf("Now is %v and Left is %v", began, Left(ctx))
		}
		check := func(err, want error, at time.Duration) {
			t.Helper()
			if !errors.Is(err, want) || Now().Sub(began) != at {
				t.Errorf("got %v at %v, want %v at %v", err, Now().Sub(began), want, at)
			}
		}
		wake := make(chan struct{})
		time.AfterFunc(2*time.Second, func() { close(wake) })
		check(Sleep(ctx, 0, nil), nil, 0)
		check(Sleep(ctx, began.Add(time.Second), wake), nil, time.Second)
		check(Sleep(ctx, Never, wake), nil, 2*time.Second)
		check(Sleep(ctx, Never, nil), context.DeadlineExceeded, time.Minute)
		check(Sleep(ctx, 0, nil), context.DeadlineExceeded, time.Minute)
	})
}
