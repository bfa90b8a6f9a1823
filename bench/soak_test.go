package bench

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/retry/retry"
)

var soakRequests = flag.Int("soak", 10_000, "the number of requests in TestSoak")

const (
	soakWorkers   = 200
	soakHeapSlack = 2 << 20 // the runtime keeps a record for each goroutine that it ever needed
)

// A soak is both ends of TestSoak. Each request has a number, and its upload and
// its response are both the tail of data from an offset.
type soak struct {
	t       *testing.T
	data    []byte
	file    string         // holds data
	applied []atomic.Int32 // by request number

	attempts, faults, succeeded, cancelled atomic.Int64
	resumes, copies                        atomic.Int64
	conns, streams                         atomic.Int64 // open now
}

func (s *soak) fail(format string, args ...any) {
	if !s.t.Failed() { // one fault would otherwise be reported thousands of times
		s.t.Errorf(format, args...)
	}
}

type soakConnKey struct{}

func (s *soak) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.attempts.Add(1)
	id, _ := strconv.Atoi(r.Header.Get("Id"))
	offset, _ := strconv.Atoi(r.Header.Get("Offset"))
	want := s.data[offset:]

	const faultKinds = 10
	fault := rand.N(200)
	if r.Method == http.MethodGet && rand.N(20) == 0 {
		fault = 8 // enough broken bodies for a short run to resume some
	}
	if r.Header.Get("Range") != "" {
		s.resumes.Add(1)
		fault = rand.N(3 * faultKinds) // so that resuming meets faults of its own
	}
	if fault < faultKinds {
		s.faults.Add(1)
	}
	switch fault { // before the upload is read
	case 0:
		w.WriteHeader(http.StatusTooManyRequests)
		return
	case 1:
		w.Header().Set("Retry-After", "0.005")
		http.Error(w, "slow down", http.StatusTooManyRequests)
		return
	case 2:
		w.WriteHeader(http.StatusServiceUnavailable)
		return
	case 3:
		panic(http.ErrAbortHandler)
	}

	got, err := io.ReadAll(r.Body)
	if err != nil {
		panic(http.ErrAbortHandler)
	}
	if r.Method != http.MethodGet && r.Method != http.MethodPatch && !bytes.Equal(got, want) {
		s.fail("request %d: an upload of %d bytes arrived damaged, as %d", id, len(want), len(got))
	}
	unsafe := (r.Method == http.MethodPost || r.Method == http.MethodPatch) && r.Header.Get("Idempotency-Key") == ""
	if s.applied[id].Add(1) > 1 && unsafe {
		s.fail("request %d: an unsafe %s was applied twice over %s", id, r.Method, r.Proto)
	}

	if r.Method == http.MethodGet && id%4 != 0 { // it can be resumed
		w.Header().Set("Etag", fmt.Sprintf(`"%d"`, offset))
	}
	switch fault { // after it has had its effect
	case 4:
		http.Error(w, "oops", http.StatusInternalServerError)
		return
	case 5:
		if r.ProtoMajor == 1 || rand.N(20) == 0 { // over HTTP/2 this breaks many requests
			conn := r.Context().Value(soakConnKey{}).(net.Conn)
			if tcp, ok := conn.(*net.TCPConn); ok {
				_ = tcp.SetLinger(0)
			}
			_ = conn.Close()
		}
		panic(http.ErrAbortHandler)
	case 6:
		soakStall(r)
	case 7:
		w.WriteHeader(http.StatusBadGateway)
		w.(http.Flusher).Flush()
		soakStall(r)
		return
	case 8:
		w = &soakCutter{w, rand.N(len(want))}
	case 9:
		if r.ProtoMajor == 1 || rand.N(20) == 0 {
			w.Header().Set("Connection", "close") // GOAWAY over HTTP/2
		}
	}
	http.ServeContent(w, r, "data.bin", time.Time{}, bytes.NewReader(want))
}

// A soakCutter aborts a response after so many bytes of its body.
type soakCutter struct {
	http.ResponseWriter
	left int
}

func (c *soakCutter) Write(p []byte) (int, error) {
	n, err := c.ResponseWriter.Write(p[:min(len(p), c.left)])
	if c.left -= n; n < len(p) {
		c.ResponseWriter.(http.Flusher).Flush()
		panic(http.ErrAbortHandler)
	}
	return n, err
}

// countCopies counts the requests that base is given while another with their number
// awaits its headers.
func (s *soak) countCopies(base *http.Transport) http.RoundTripper {
	var waiting sync.Map
	return struct {
		tripperFunc
		idleCloser
	}{func(req *http.Request) (*http.Response, error) {
		if _, second := waiting.LoadOrStore(req.Header.Get("Id"), true); second && req.Method == http.MethodGet {
			s.copies.Add(1)
		}
		defer waiting.Delete(req.Header.Get("Id"))
		return base.RoundTrip(req)
	}, base}
}

type idleCloser interface{ CloseIdleConnections() }

// soakStall mostly pauses, and sometimes outlasts the client's patience.
func soakStall(r *http.Request) {
	pause := rand.N(50 * time.Millisecond)
	if rand.N(10) == 0 {
		pause = 1500 * time.Millisecond
	}
	select {
	case <-time.After(pause):
	case <-r.Context().Done():
	}
}

// serve starts a server, and returns its URL and net/http's default transport for it.
func (s *soak) serve(http2 bool) (string, *http.Transport) {
	server := httptest.NewUnstartedServer(s)
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.Config.ConnContext = func(ctx context.Context, c net.Conn) context.Context {
		return context.WithValue(ctx, soakConnKey{}, c)
	}
	server.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		switch state {
		case http.StateNew:
			s.conns.Add(1)
		case http.StateClosed:
			s.conns.Add(-1)
		}
	}
	base := http.DefaultTransport.(*http.Transport).Clone()
	base.Proxy = nil
	base.MaxIdleConnsPerHost = base.MaxIdleConns // with the default of 2, ports run out
	base.IdleConnTimeout = 2 * time.Second       // its timer keeps a dead HTTP/2 connection's buffers alive
	if server.EnableHTTP2 = http2; http2 {
		server.StartTLS()
		base.TLSClientConfig = server.Client().Transport.(*http.Transport).TLSClientConfig.Clone()
	} else {
		server.Start()
	}
	s.t.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
	return server.URL, base
}

// A soakStream is a body that cannot be rewound, and has no stated length.
type soakStream struct {
	io.Reader
	open *atomic.Int64
}

func (s soakStream) Close() error {
	s.open.Add(-1)
	return nil
}

// request returns a random kind of request, and the response that it should get.
func (s *soak) request(ctx context.Context, url string, id int) (_ *http.Request, want []byte, err error) {
	offset := len(s.data) - 2 - rand.N(2<<10)
	if rand.N(100) == 0 {
		offset = rand.N(len(s.data) - 1)
	}
	want = s.data[offset:]
	// A PATCH stands for an unsafe request with no body, which net/http treats differently.
	method := []string{"GET", "GET", "PUT", "POST", "POST", "POST", "PATCH"}[rand.N(7)]
	var body io.Reader
	switch kind := rand.N(10); {
	case method == http.MethodGet || method == http.MethodPatch:
	case kind == 0:
		s.streams.Add(1)
		body = soakStream{bytes.NewReader(want), &s.streams}
	case kind == 1:
		f, err := os.Open(s.file)
		if err == nil {
			_, err = f.Seek(int64(offset), io.SeekStart)
		}
		if err != nil {
			return nil, nil, err
		}
		body = f
	default:
		body = bytes.NewReader(want)
	}
	req, err := http.NewRequestWithContext(ctx, method, url, body)
	if err != nil {
		return nil, nil, err
	}
	req.Header.Set("Id", strconv.Itoa(id))
	req.Header.Set("Offset", strconv.Itoa(offset))
	if method == http.MethodPost && rand.N(3) == 0 {
		req.Header.Set("Idempotency-Key", strconv.Itoa(id))
	}
	return req, want, nil
}

// call makes one request. Its context outlives it, so that cancelling hides no leak.
func (s *soak) call(ctx context.Context, client *retry.Client, url string, id int) {
	if rand.N(50) == 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithCancel(ctx)
		defer time.AfterFunc(rand.N(20*time.Millisecond), cancel).Stop()
		defer cancel()
	}
	req, want, err := s.request(ctx, url, id)
	if err != nil {
		s.fail("request %d: %v", id, err)
		return
	}
	var got []byte
	if rand.N(2) == 0 {
		got, err = client.Do(ctx, req)
	} else {
		got, err = soakFetch(client.HTTP, req)
	}
	switch {
	case errors.Is(err, context.Canceled):
		if s.cancelled.Add(1); ctx.Err() == nil {
			s.fail("request %d was not cancelled, but gave: %v", id, err)
		}
	case err != nil:
	case !bytes.Equal(got, want) || s.applied[id].Load() == 0:
		s.fail("request %d: succeeded with %d bytes of %d, applied %d times", id, len(got), len(want), s.applied[id].Load())
	default:
		s.succeeded.Add(1)
	}
}

func soakFetch(client *http.Client, req *http.Request) ([]byte, error) {
	resp, err := client.Do(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return nil, errors.New(resp.Status) // and the body goes unread
	}
	return io.ReadAll(resp.Body)
}

type soakUsage struct{ Goroutines, Conns, Streams, Heap int64 }

func (s *soak) usage() soakUsage {
	runtime.GC()
	runtime.GC() // empties sync.Pools
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return soakUsage{int64(runtime.NumGoroutine()), s.conns.Load(), s.streams.Load(), int64(m.HeapAlloc)}
}

// TestSoak sends requests of every kind through servers that reset, stall, throttle
// and truncate at random, and cancels, resumes and hedges some. Use -soak to set their number.
func TestSoak(t *testing.T) {
	n := int64(*soakRequests)
	if n <= 0 {
		t.Fatal("-soak must be positive")
	}
	s := &soak{t: t, data: make([]byte, 256<<10), file: filepath.Join(t.TempDir(), "data"), applied: make([]atomic.Int32, n)}
	_, _ = rand.NewChaCha8([32]byte{}).Read(s.data)
	if err := os.WriteFile(s.file, s.data, 0o600); err != nil {
		t.Fatal(err)
	}
	var urls []string
	var clients []*retry.Client
	for _, http2 := range []bool{false, true} {
		url, base := s.serve(http2)
		for _, transport := range []*retry.Transport{
			{Transport: base},
			{Transport: struct{ *http.Transport }{base}, AttemptTimeout: time.Second, MaxInFlight: 32}, // as under middleware
			{Transport: base, HedgeAfter: 5 * time.Millisecond, StallTimeout: time.Second},
			{Transport: s.countCopies(base), HedgeAfter: 5 * time.Millisecond, MaxInFlight: 32, DisablePacing: true},
		} {
			urls, clients = append(urls, url), append(clients, &retry.Client{HTTP: &http.Client{Transport: transport}})
		}
	}

	before, start := s.usage(), time.Now()
	var wg sync.WaitGroup
	var taken atomic.Int64
	for worker := range soakWorkers {
		wg.Go(func() {
			for id := taken.Add(1) - 1; id < n && !t.Failed(); id = taken.Add(1) - 1 {
				s.call(t.Context(), clients[worker%len(clients)], urls[worker%len(urls)], int(id))
			}
		})
	}
	wg.Wait()
	t.Logf("%d requests in %v: %d succeeded, %d cancelled; %d attempts arrived, %d met a fault",
		n, time.Since(start).Round(time.Millisecond), s.succeeded.Load(), s.cancelled.Load(), s.attempts.Load(), s.faults.Load())
	t.Logf("%d requests were for the rest of a body, and at least %d were hedges", s.resumes.Load(), s.copies.Load())
	if s.succeeded.Load() < n/2 || s.resumes.Load() == 0 || s.copies.Load() == 0 {
		t.Error("too few succeeded, resumed or were hedged for the run to show anything")
	}

	for deadline := time.Now().Add(time.Minute); ; time.Sleep(50 * time.Millisecond) {
		for _, c := range clients {
			c.HTTP.CloseIdleConnections()
		}
		after := s.usage()
		report := fmt.Sprintf("before %+v, after %+v", before, after)
		if after.Goroutines <= before.Goroutines && after.Conns == 0 && after.Streams == 0 && after.Heap <= before.Heap+soakHeapSlack {
			t.Log(report)
			return
		}
		if time.Now().After(deadline) {
			t.Fatal("leak: " + report)
		}
	}
}
