// Package keyed is a map that forgets what is no longer needed, without a goroutine.
package keyed

import (
	"cmp"
	"iter"
	"maps"
	"slices"
	"time"

	"github.com/retry/retry/internal/clock"
)

// MaxSpare is how many values that may be dropped survive a sweep.
const MaxSpare = 16384

// A sweep visits every value, so it waits until the table has doubled or until
// enough time has passed to make its cost negligible.
const (
	minSweepSize   = 1024
	minSweepPeriod = time.Second
	periodPerValue = 10 * time.Microsecond
)

// A Value says how long it is worth keeping.
type Value interface {
	// KeepUntil returns clock.Never if the value must not be dropped. Otherwise it
	// goes after that instant, or sooner if MaxSpare others want to stay longer.
	KeepUntil() time.Duration
}

// A Table is guarded by its owner's mutex. The zero value is empty.
type Table[K comparable, V Value] struct {
	values    map[K]V
	peak      int // the most values that the map has held
	sweepSize int
	sweepAt   time.Duration
}

// Get returns the value for key. It first sweeps the table, if that is due.
func (t *Table[K, V]) Get(key K, now time.Duration) (V, bool) {
	if len(t.values) >= t.sweepSize || now >= t.sweepAt {
		t.sweep(now)
	}
	v, ok := t.values[key]
	return v, ok
}

// Put stores a value for a key that Get did not find.
func (t *Table[K, V]) Put(key K, v V) { t.values[key] = v }

// Values returns every value, in no order.
func (t *Table[K, V]) Values() iter.Seq[V] { return maps.Values(t.values) }

func (t *Table[K, V]) sweep(now time.Duration) {
	type candidate struct {
		key   K
		until time.Duration
	}
	var spare []candidate
	t.peak = max(t.peak, len(t.values))
	for key, v := range t.values {
		if until := v.KeepUntil(); until <= now {
			delete(t.values, key)
		} else if until != clock.Never {
			spare = append(spare, candidate{key, until})
		}
	}
	if excess := len(spare) - MaxSpare; excess > 0 {
		slices.SortFunc(spare, func(a, b candidate) int { return cmp.Compare(a.until, b.until) })
		for _, c := range spare[:excess] {
			delete(t.values, c.key)
		}
	}
	size := len(t.values)
	if t.values == nil || size < t.peak/4 { // a Go map never gives memory back
		smaller := make(map[K]V, size)
		maps.Copy(smaller, t.values)
		t.values, t.peak = smaller, size
	}
	t.sweepSize = max(minSweepSize, 2*size)
	t.sweepAt = now + max(minSweepPeriod, time.Duration(size)*periodPerValue)
}
