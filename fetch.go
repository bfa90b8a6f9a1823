package retry

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"math"
	"net/http"
	"net/url"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/retry/retry/internal/limit"
)

// A Result is the outcome for one URL of [Client.FetchEach] or [Client.FetchAll].
type Result struct {
	URL  string
	Body []byte
	Err  error

	Index    int         // of URL in the list, from zero
	Header   http.Header // of the last response, or nil if the call ended without one
	FinalURL string      // that gave that response, after any redirects
}

// FetchAll is [Client.FetchEach] for a slice. It returns a Result for each URL, in order,
// even when ctx ends.
func (c *Client) FetchAll(ctx context.Context, urls []string, workers int) []Result {
	results, yielded := make([]Result, len(urls)), 0
	for r := range c.FetchEach(ctx, slices.Values(urls), workers) {
		results[r.Index] = r
		yielded++
	}
	for i := yielded; i < len(urls); i++ { // ctx ended before these were read
		results[i] = Result{URL: urls[i], Index: i, Err: limit.ContextError(ctx)}
	}
	return results
}

// FetchEach gets the urls, and yields each Result as it is ready. Leaving the loop cancels
// the rest. When ctx ends, the URLs that were read ahead yield its error, and the others
// yield nothing.
//
// At most workers requests are on the wire, or one if workers is not positive. A URL that
// waits for its host's pace or a backoff holds no worker, and a free worker goes to the host
// with the fewest URLs under way. So a slow or dead host does not hold up the others.
//
// The list may be endless. It is read ahead by at most 65,536 URLs or 8 MiB, in another
// goroutine, and a panic there is raised again in the loop. If urls is blocked when the
// loop ends, that goroutine stays until urls yields or returns. urls is not read while the
// loop's body runs, so a body that feeds it must never block on that, as on a full channel.
//
// No URL is started while the loop has as many Results left to take as there are workers.
// Those under way still finish, retries included.
func (c *Client) FetchEach(ctx context.Context, urls iter.Seq[string], workers int) iter.Seq[Result] {
	return func(yield func(Result) bool) {
		n := min(max(workers, 1), math.MaxInt/4) // so that sums with it cannot overflow
		loop := &crawl{client: c, workers: make(limit.Semaphore, n), hosts: map[string]*hostQueue{}}
		loop.done = make(chan *fetched, min(n, readAhead/smallestURL)) // a buffer is allocated whole
		loop.run(ctx, urls, yield)
	}
}

const (
	// readAhead bounds the bytes of the URLs that are queued, each counting as at least smallestURL.
	// A host's queue counts as hostBytes.
	readAhead, smallestURL, hostBytes = 8 << 20, 128, 512
	// A call costs a goroutine, so those that hold no worker are bounded too.
	spareCalls, spareCallsPerHost = 512, 64
	// sourceGrace is how long the list may take to fill the read-ahead at the start, and to
	// stop at the end. After that it counts as blocked, and the loop goes on without it.
	sourceGrace = 20 * time.Millisecond
	// A call that has not claimed its worker within claimWithin is waiting for something else.
	claimWithin = time.Millisecond
)

// A crawl is one loop over FetchEach. Its calls use only the first group of fields.
type crawl struct {
	client  *Client
	workers limit.Semaphore
	done    chan *fetched // is full while the loop is too far behind for another call to start

	hosts       map[string]*hostQueue // those with a URL queued or under way
	ready       []*hostQueue          // those that may start a call, in the order of compareHosts
	queuedBytes int
	calls       int // started, and not yet yielded
}

// A hostQueue is one host's part of a crawl.
type hostQueue struct {
	name   string
	queue  []queuedURL
	calls  int          // started, and not yet yielded
	unsent atomic.Int64 // those of them that wait to make their first attempt
	failed int          // 1 if the latest call got no answer or gave up, or else 0
}

type queuedURL struct {
	url   string
	index int
}

type fetched struct {
	Result
	host *hostQueue
}

// run queues the urls, starts calls and yields their results. It starts a call only when
// a worker is free, so that time in the queue does not count against a call's timeouts.
func (c *crawl) run(ctx context.Context, urls iter.Seq[string], yield func(Result) bool) {
	ctx, cancel := context.WithCancel(ctx)
	source, panicked := make(chan queuedURL), make(chan any, 1)
	go readURLs(ctx, urls, source, panicked)
	defer func() {
		cancel()
		for ; c.calls > 0; c.calls-- {
			<-c.done
		}
		select {
		case p := <-panicked:
			if p != nil {
				panic(p)
			}
		case <-time.After(sourceGrace):
		}
	}()

	// Without a first look at the list, its first host would get every worker.
	firstLook, reading := time.After(sourceGrace), true
	for reading || len(c.hosts) > 0 {
		wantsURL := reading && c.queuedBytes+len(c.hosts)*hostBytes < readAhead
		looked := firstLook == nil || !wantsURL
		select {
		case next, ok := <-enabled(source, wantsURL):
			reading = ok
			if ok {
				c.enqueue(next)
			} else if len(panicked) > 0 {
				return
			}
		case <-firstLook:
			firstLook = nil
		case <-enabled(ctx.Done(), reading):
			reading = false
		case enabled(c.workers, looked && c.mayStart()) <- struct{}{}:
			c.start(ctx, c.ready[0])
		case f := <-c.done:
			c.finish(f)
			if !yield(f.Result) {
				return
			}
		}
	}
}

// mayStart reports whether the first ready host may start a call. The more calls a host
// has, the more it must leave for the others.
func (c *crawl) mayStart() bool {
	return len(c.done) < cap(c.done) && len(c.ready) > 0 && c.ready[0].calls < 2*cap(c.workers)+spareCalls-c.calls
}

// enabled returns ch if on is true, and otherwise nil, which a select never chooses.
func enabled[C any](ch C, on bool) (orNil C) {
	if on {
		return ch
	}
	return orNil
}

// readURLs sends the urls until ctx ends, and then closes both channels. If urls panics, the
// value is in panicked by then.
func readURLs(ctx context.Context, urls iter.Seq[string], source chan<- queuedURL, panicked chan<- any) {
	defer func() {
		if p := recover(); p != nil {
			panicked <- p
		}
		close(panicked)
		close(source)
	}()
	index := 0
	for u := range urls {
		select {
		case source <- queuedURL{u, index}:
			index++
		case <-ctx.Done():
			return
		}
	}
}

// compareHosts puts first the host with the fewest calls, counting a failure as one more,
// and of those the one whose next URL is earliest in the list. Both must have a URL queued.
func compareHosts(a, b *hostQueue) int {
	return cmp.Or(cmp.Compare(a.calls+a.failed, b.calls+b.failed), cmp.Compare(a.queue[0].index, b.queue[0].index))
}

// unlist takes h out of ready, before a change that would move it there.
func (c *crawl) unlist(h *hostQueue) {
	if len(h.queue) == 0 {
		return
	}
	if i, found := slices.BinarySearchFunc(c.ready, h, compareHosts); found && i == 0 {
		c.ready = c.ready[1:] // the usual case, in which Delete would move all the others
	} else if found {
		c.ready = slices.Delete(c.ready, i, i+1)
	}
}

// list puts h in ready if it may start a call. If it has too many, the next to finish lists
// it again. No more than workers wait for its pace, where their timeouts are running.
func (c *crawl) list(h *hostQueue) {
	if len(h.queue) > 0 && h.calls < cap(c.workers)+spareCallsPerHost && h.unsent.Load() < int64(cap(c.workers)) {
		i, _ := slices.BinarySearchFunc(c.ready, h, compareHosts)
		c.ready = slices.Insert(c.ready, i, h)
	}
}

func (c *crawl) enqueue(next queuedURL) {
	var name string // stays empty for a bad URL, whose call will report it
	if u, err := url.Parse(next.url); err == nil {
		name = u.Host
	}
	h := c.hosts[name]
	if h == nil {
		h = &hostQueue{name: name}
		c.hosts[name] = h
	}
	c.queuedBytes += max(len(next.url), smallestURL)
	h.queue = append(h.queue, next)
	if len(h.queue) == 1 {
		c.list(h)
	}
}

// start calls h's next URL, with a worker that the caller has taken for it.
func (c *crawl) start(ctx context.Context, h *hostQueue) {
	c.unlist(h)
	next := h.queue[0]
	h.queue[0], h.queue = queuedURL{}, h.queue[1:]
	c.queuedBytes -= max(len(next.url), smallestURL)
	c.calls++
	h.calls++
	c.list(h)
	go c.get(ctx, h, Result{URL: next.url, Index: next.index})
}

// get makes one call. The worker that it was started with goes to its first attempt, unless
// that has to wait for something else.
func (c *crawl) get(ctx context.Context, h *hostQueue, r Result) {
	reservation := time.AfterFunc(claimWithin, func() { h.unsent.Add(1); c.workers.Free() })
	var once sync.Once
	claim := func() (kept bool) { // true at most once
		once.Do(func() {
			kept = reservation.Stop()
			if !kept {
				h.unsent.Add(-1)
			}
		})
		return kept
	}
	// An attempt must not wait for the loop: the call's timeouts are running, and the loop
	// may need the slot that the call holds.
	resp, body, err := c.client.get(ctx, r.URL, func(ctx context.Context) (func(), error) {
		if !claim() {
			if err := c.workers.Acquire(ctx); err != nil {
				return nil, err
			}
		}
		return sync.OnceFunc(c.workers.Free), nil
	})
	if claim() { // there was no attempt
		c.workers.Free()
	}
	r.Body, r.Err = body, err
	if resp != nil {
		r.Header, r.FinalURL = resp.Header, resp.Request.URL.String()
	}
	c.done <- &fetched{r, h}
}

func (c *crawl) finish(f *fetched) {
	h := f.host
	c.unlist(h)
	c.calls--
	h.calls--
	h.failed = 0
	if f.Header == nil || errors.Is(f.Err, ErrExhausted) {
		h.failed = 1
	}
	c.list(h)
	if h.calls == 0 && len(h.queue) == 0 {
		delete(c.hosts, h.name)
	}
}
