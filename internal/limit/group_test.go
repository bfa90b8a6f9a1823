package limit

import (
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/time/rate"
)

func TestSweepKeepsWhatIsInUseAndTheLatest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const keys, inUse = 8 * maxSpare, 100
		p := &PerKey{NewLimiter: func(string) Limiter { return rate.NewLimiter(1, 1) }}
		for key := range keys {
			if plan := Resolve(p, strconv.Itoa(key)); key >= inUse {
				plan.Release()
			}
			time.Sleep(time.Microsecond)
		}
		if size := len(p.entries); size > 2*(maxSpare+inUse) {
			t.Errorf("holds %d of %d keys", size, keys)
		}
		for key := range keys {
			if p.entries[strconv.Itoa(key)] == nil && (key < inUse || key >= keys-maxSpare) {
				t.Fatalf("key %d was dropped", key)
			}
		}
	})
}

func TestSweepDropsAKeyWhoseLimiterPanicked(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := &PerKey{NewLimiter: func(key string) Limiter {
			if key == "bad" {
				panic(key)
			}
			return nil
		}}
		func() {
			defer func() { _ = recover() }()
			Resolve(p, "bad")
		}()
		time.Sleep(time.Minute)
		Resolve(p, "good").Release()
		if p.entries["bad"] != nil {
			t.Error("the key is kept")
		}
	})
}
