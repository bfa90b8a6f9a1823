package keyed

import (
	"slices"
	"testing"
	"time"

	"github.com/retry/retry/internal/clock"
)

type value struct {
	until time.Duration
	asked *int
}

func (v value) KeepUntil() time.Duration { *v.asked++; return v.until }

func TestSweepByTime(t *testing.T) {
	var table Table[int, value]
	for key, until := range []time.Duration{0, time.Minute, time.Hour, clock.Never} {
		table.Get(key, 1)
		table.Put(key, value{until, new(int)})
	}
	for key, want := range []bool{false, false, true, true} {
		if _, ok := table.Get(key, time.Minute); ok != want {
			t.Errorf("key %d: kept is %v", key, ok)
		}
	}
}

func TestSweepBySize(t *testing.T) {
	const keys, owing = 8 * MaxSpare, 100
	var table Table[int, value]
	asked := 0
	for key := range keys {
		v := value{time.Hour + time.Duration(key), &asked}
		if key < owing {
			v.until = clock.Never
		}
		table.Get(key, 1)
		table.Put(key, v)
	}
	if size := len(slices.Collect(table.Values())); size > 2*(MaxSpare+owing) || asked > 3*keys {
		t.Errorf("holds %d values after %d visits for %d keys", size, asked, keys)
	}
	for key := range keys {
		if _, ok := table.Get(key, 1); !ok && (key < owing || key >= keys-MaxSpare) {
			t.Fatalf("key %d was dropped", key)
		}
	}
}
