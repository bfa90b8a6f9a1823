package bench

import (
	"bytes"
	"fmt"
	"io"
	"maps"
	"math"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/retry/retry"
)

const (
	stubURL  = "https://api.example/v1/items/1"
	stubJSON = `{"id":1,"name":"item"}`
)

var ordinaryHeader = http.Header{
	"Cache-Control":  {"no-cache"},
	"Content-Length": {strconv.Itoa(len(stubJSON))},
	"Content-Type":   {"application/json"},
	"Date":           {time.Now().UTC().Format(http.TimeFormat)},
	"Etag":           {`"5d8c72a5"`},
	"Server":         {"stub"},
	"Vary":           {"Accept-Encoding"},
	"X-Request-Id":   {"7f3a9c1e"},
}

// rateLimitHeader announces a limit that is never near.
func rateLimitHeader() http.Header {
	h := ordinaryHeader.Clone()
	h.Set("X-Ratelimit-Limit", "1000000000")
	h.Set("X-Ratelimit-Remaining", "999999999")
	h.Set("X-Ratelimit-Reset", strconv.FormatInt(time.Now().Add(time.Minute).Unix(), 10))
	return h
}

type stubResponse struct {
	http.Response
	strings.Reader
}

func (*stubResponse) Close() error { return nil }

// stubServer reads the request and answers 200 with a short body, in one allocation.
func stubServer(header http.Header) http.RoundTripper {
	return tripperFunc(func(req *http.Request) (*http.Response, error) {
		if req.Body != nil {
			defer req.Body.Close()
			// Hiding WriteTo makes the bytes move, as they would to a socket.
			if _, err := io.Copy(io.Discard, struct{ io.Reader }{req.Body}); err != nil {
				return nil, err
			}
		}
		r := &stubResponse{StatusCode: http.StatusOK, Header: header, ContentLength: int64(len(stubJSON)), Request: req}
		r.Reset(stubJSON)
		r.Body = r
		return &r.Response, nil
	})
}

func stubGet() *http.Request {
	u, _ := url.Parse(stubURL)
	return &http.Request{Method: http.MethodGet, URL: u, Header: http.Header{"Authorization": {"Bearer 0123456789abcdef0123456789abcdef"}}}
}

func closeBody(resp *http.Response, err error) error {
	if err != nil {
		return err
	}
	return resp.Body.Close()
}

func serialAndParallel(b *testing.B, e entrant) {
	b.Run(e.name+"/serial", e.serial)
	b.Run(e.name+"/parallel", e.parallel)
}

// benchmarkLibraries times call over the bare stub, and through each library.
func benchmarkLibraries(b *testing.B, header http.Header, call func(http.RoundTripper) error) {
	bare := library{"bare", func(base http.RoundTripper) http.RoundTripper { return base }}
	for _, l := range []library{bare, ourLibrary, retryablehttpLibrary, failsafeLibrary} {
		rt := l.wrap(stubServer(header))
		serialAndParallel(b, entrant{l.name, func() error { return call(rt) }})
	}
}

func BenchmarkGet(b *testing.B) {
	req := stubGet()
	get := func(rt http.RoundTripper) error { return closeBody(rt.RoundTrip(req)) }
	b.Run("ordinary", func(b *testing.B) { benchmarkLibraries(b, ordinaryHeader, get) })
	b.Run("rate-limit-headers", func(b *testing.B) { benchmarkLibraries(b, rateLimitHeader(), get) })
}

// BenchmarkSetting times a healthy GET, read to its end, with each setting that adds work to it.
func BenchmarkSetting(b *testing.B) {
	req := stubGet()
	peek := func(resp *http.Response) (time.Duration, bool) {
		_, err := io.Copy(io.Discard, resp.Body)
		return 0, err != nil
	}
	for _, c := range []struct {
		name      string
		transport *retry.Transport
	}{
		{"none", &retry.Transport{}},
		{"AttemptTimeout", &retry.Transport{AttemptTimeout: time.Minute}},
		{"StallTimeout", &retry.Transport{StallTimeout: time.Minute}},
		{"HedgeAfter", &retry.Transport{HedgeAfter: time.Minute}},
		{"MaxWait", &retry.Transport{Policy: retry.Policy{MaxWait: time.Minute}}},
		{"IsThrottle", &retry.Transport{IsThrottle: func(*http.Response) (time.Duration, bool) { return 0, false }}},
		{"IsThrottle-reading", &retry.Transport{IsThrottle: peek}},
	} {
		c.transport.Transport = stubServer(ordinaryHeader)
		serialAndParallel(b, entrant{c.name, func() error { return consume(c.transport.RoundTrip(req)) }})
	}
}

// BenchmarkStats times Stats when this many hosts have each just refused a few requests.
func BenchmarkStats(b *testing.B) {
	for _, hosts := range []int{0, 1, 1000} {
		b.Run(fmt.Sprint("hosts=", hosts), func(b *testing.B) {
			transport := &retry.Transport{Policy: retry.Policy{MaxAttempts: 1, MaxWait: time.Nanosecond}}
			transport.Transport = tripperFunc(func(*http.Request) (*http.Response, error) {
				return &http.Response{StatusCode: http.StatusTooManyRequests, Header: http.Header{"Retry-After": {"100"}}}, nil
			})
			for i := range 8 * hosts {
				req := stubGet()
				req.URL.Host = strconv.Itoa(i%hosts) + ".example"
				_ = closeBody(transport.RoundTrip(req)) // MaxWait fails those that the pace would hold
			}
			if paces := transport.Stats().Paces; (len(paces) > 0) != (hosts > 0) {
				b.Fatalf("%d paces for %d hosts", len(paces), hosts)
			}
			b.ReportAllocs()
			for b.Loop() {
				transport.Stats()
			}
		})
	}
}

func BenchmarkPost(b *testing.B) {
	for _, size := range []struct {
		name  string
		bytes int
	}{{"1KiB", 1 << 10}, {"64MiB", 64 << 20}} {
		b.Run(size.name, func(b *testing.B) {
			payload := bytes.Repeat([]byte("x"), size.bytes)
			benchmarkLibraries(b, ordinaryHeader, func(rt http.RoundTripper) error {
				req, err := http.NewRequest(http.MethodPost, stubURL, bytes.NewReader(payload))
				if err != nil {
					return err
				}
				return closeBody(rt.RoundTrip(req))
			})
		})
	}
}

func BenchmarkFetchAll(b *testing.B) {
	for _, n := range []int{100, 100_000} {
		urls := make([]string, n)
		for i := range urls {
			urls[i] = stubURL + strconv.Itoa(i)
		}
		for _, workers := range []int{1, 16} {
			b.Run(fmt.Sprintf("urls=%d/workers=%d", n, workers), func(b *testing.B) {
				client := &retry.Client{HTTP: &http.Client{Transport: ourLibrary.wrap(stubServer(ordinaryHeader))}}
				entrant{call: func() error {
					for _, r := range client.FetchAll(b.Context(), urls, workers) {
						if r.Err != nil {
							return r.Err
						}
					}
					return nil
				}}.serial(b)
				b.ReportMetric(float64(b.Elapsed())/float64(b.N*n), "ns/url")
			})
		}
	}
}

// TestReportLoopback compares throughput over real sockets. The clients take short
// turns in random order on the same connections, and each turn is compared with the
// bare client's in that round. A second bare client shows what the method can resolve.
func TestReportLoopback(t *testing.T) {
	needReportFlag(t)
	const rounds, requests = 400, 400
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		maps.Copy(w.Header(), ordinaryHeader)
		_, _ = io.WriteString(w, stubJSON)
	}))
	defer server.Close()
	req := stubGet()
	req.URL.Scheme, req.URL.Host = "http", server.Listener.Addr().String()

	printHead("Workers", "Client", "Requests a second", "Over bare", "95% interval")
	for _, workers := range []int{1, 16} {
		pool := pooledTransport(t, workers)
		names := []string{"bare", "bare again", ourLibrary.name}
		clients := []*http.Client{{Transport: pool}, {Transport: pool}, {Transport: ourLibrary.wrap(pool)}}
		speeds := make([][]float64, len(clients))
		for range rounds {
			for _, i := range rand.Perm(len(clients)) {
				start := time.Now()
				completeAll(t, requests, workers, func(int) error { return consume(clients[i].Do(req)) })
				speeds[i] = append(speeds[i], requests/time.Since(start).Seconds())
			}
		}
		for i, name := range names {
			ratio, margin := pairedRatio(speeds[i], speeds[0])
			printRow(strconv.Itoa(workers), name, fmt.Sprintf("%.0f", medianOf(speeds[i])), fmt.Sprintf("%.3f", ratio),
				fmt.Sprintf("%.3f to %.3f", ratio/margin, ratio*margin))
		}
	}
}

// pairedRatio returns the geometric mean of a[i]/b[i], and the factor of two standard
// errors. A median would hide the turns in which the garbage collector ran.
func pairedRatio(a, b []float64) (ratio, margin float64) {
	var sum, squares float64
	for i := range a {
		x := math.Log(a[i] / b[i])
		sum, squares = sum+x, squares+x*x
	}
	n := float64(len(a))
	mean := sum / n
	return math.Exp(mean), math.Exp(2 * math.Sqrt((squares/n-mean*mean)/(n-1)))
}
