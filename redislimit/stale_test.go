package redislimit

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retry/retry"
)

func TestOldFailureIsNotBelieved(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		k, o := new(link), newOptions(retry.NewQuota(time.Hour, 1), 0, nil)
		_ = k.fail(o, errors.New("down"))
		if !k.usesFallback(o) {
			t.Error("the fallback is not in use after a failure")
		}
		time.Sleep(time.Minute)
		if k.usesFallback(o) {
			t.Error("the fallback is in use after a minute with no calls")
		}
	})
}
