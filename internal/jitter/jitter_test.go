package jitter

import (
	"testing"
	"time"
)

func TestSeedRepeatsUntilRestored(t *testing.T) {
	first := func() time.Duration {
		defer Seed(1)()
		return UpTo(time.Hour)
	}
	want := first()
	if got := first(); got != want {
		t.Errorf("the same seed gave %v and %v", want, got)
	}
	if seeded.Load() != nil {
		t.Error("the seed outlived its restore")
	}
}
