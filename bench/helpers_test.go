package bench

import (
	"flag"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
)

var reportFlag = flag.Bool("report", false, "run the TestReport commands, which are slow")

func needReportFlag(t *testing.T) {
	t.Helper()
	if !*reportFlag {
		t.Skip("slow: run with -report")
	}
}

// printHead starts a Markdown table.
func printHead(cells ...string) {
	fmt.Println()
	printRow(cells...)
	fmt.Println(strings.Repeat("|---", len(cells)) + "|")
}

func printRow(cells ...string) { fmt.Println("| " + strings.Join(cells, " | ") + " |") }

func medianOf(v []float64) float64 {
	v = slices.Sorted(slices.Values(v))
	return (v[(len(v)-1)/2] + v[len(v)/2]) / 2
}

// tripperFunc is a function as an [http.RoundTripper].
type tripperFunc func(*http.Request) (*http.Response, error)

func (f tripperFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

// pooledTransport keeps a connection for every worker, where the default keeps two.
func pooledTransport(tb testing.TB, workers int) *http.Transport {
	pool := &http.Transport{MaxIdleConnsPerHost: workers}
	tb.Cleanup(pool.CloseIdleConnections)
	return pool
}

// consume reads and closes a response. Any status but 200 is an error.
func consume(resp *http.Response, err error) error {
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if _, err := io.Copy(io.Discard, resp.Body); err != nil {
		return err
	}
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("status %d", resp.StatusCode)
	}
	return nil
}

// doAll does the jobs from a pool of workers, and returns the errors of those that failed.
func doAll(jobs, workers int, do func(job int) error) []error {
	errs := make([]error, jobs)
	var taken atomic.Int64
	var wg sync.WaitGroup
	for range workers {
		wg.Go(func() {
			for job := int(taken.Add(1)) - 1; job < jobs; job = int(taken.Add(1)) - 1 {
				errs[job] = do(job)
			}
		})
	}
	wg.Wait()
	return slices.DeleteFunc(errs, func(err error) bool { return err == nil })
}

// completeAll is like doAll, but fails the test if any job is lost.
func completeAll(tb testing.TB, jobs, workers int, do func(job int) error) {
	tb.Helper()
	if errs := doAll(jobs, workers, do); len(errs) > 0 {
		tb.Errorf("lost %d of %d jobs, the first to: %v", len(errs), jobs, errs[0])
	}
}
