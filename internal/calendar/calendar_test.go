package calendar

import (
	"testing"
	"time"
	_ "time/tzdata"
)

func TestNextDayAgainstAScan(t *testing.T) {
	const step = 15 * time.Minute // every offset since 2011 is a multiple
	date := func(t time.Time) int { return t.Year()*1000 + t.YearDay() }
	for _, zone := range []string{
		"UTC", "America/Los_Angeles", "America/Sao_Paulo", "America/Havana", "America/Santiago", "Asia/Beirut",
		"Australia/Lord_Howe", "Antarctica/Troll", "Pacific/Apia", "Pacific/Chatham",
	} {
		loc, err := time.LoadLocation(zone)
		if err != nil {
			t.Fatal(err)
		}
		for _, year := range []int{2011, 2018, 2040} { // the last is a leap year that only a zone's rule covers
			for start := time.Date(year, 1, 1, 12, 0, 0, 0, loc); start.Year() == year; {
				want := start
				for date(want) <= date(start) {
					want = want.Add(step)
				}
				for _, from := range []time.Time{start, start.Add(time.Hour), want.Add(-time.Hour), want.Add(-1)} {
					if got := NextDay(from); !got.Equal(want) {
						t.Fatalf("%s: NextDay(%v) = %v, want %v", zone, from, got, want)
					}
				}
				start = want
			}
		}
	}
}
