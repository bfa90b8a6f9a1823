// Package calendar finds where days begin.
package calendar

import "time"

// NextDay returns the first instant after t that has a later date in t's
// location. time.Date cannot: it leaves a skipped or repeated midnight undefined.
func NextDay(t time.Time) time.Time {
	year, month, day := t.Date()
	midnight := time.Date(year, month, day+1, 0, 0, 0, 0, time.UTC)
	for {
		_, offset := t.Zone()
		start := midnight.Add(-time.Duration(offset) * time.Second).In(t.Location())
		if !start.After(t) {
			return t // the clocks jumped over midnight
		}
		_, change := t.ZoneBounds()
		if !change.After(t) || change.After(start) {
			return start
		}
		t = change
	}
}
