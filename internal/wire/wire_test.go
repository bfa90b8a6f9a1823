package wire

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"os"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/retry/retry/internal/neterr"
	"github.com/retry/retry/internal/replay"
)

type tripper func(*http.Request) (*http.Response, error)

func (f tripper) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

func answer(body io.ReadCloser) tripper {
	return func(*http.Request) (*http.Response, error) {
		return &http.Response{StatusCode: http.StatusOK, Body: body}, nil
	}
}

// prepare returns an attempt at a request that never reaches a socket.
func prepare(t *testing.T, body io.Reader, o Options) *Attempt {
	a := new(Attempt)
	req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, "https://api.invalid", body)
	if err != nil {
		t.Fatal(err)
	}
	replayable := replay.New(req)
	t.Cleanup(replayable.Close)
	if err := replayable.Ready(); err != nil {
		t.Fatal(err)
	}
	a.Prepare(req.Context(), req, &replayable, o)
	return a
}

func send(t *testing.T, body io.Reader, o Options) Result {
	r := prepare(t, body, o).Send()
	t.Cleanup(r.Close)
	return r
}

func bodyOver(source io.ReadCloser) *Body {
	var r Result
	r.Send(answer(source), nil)
	return r.Body()
}

// drip gives one byte of text after each gap. Only closing it breaks off a read.
func drip(text string, gap func() time.Duration) io.ReadCloser {
	r, w := io.Pipe()
	go func() {
		defer w.Close()
		for i := range len(text) {
			time.Sleep(gap())
			_, _ = w.Write([]byte{text[i]})
		}
	}()
	return r
}

func every(d time.Duration) func() time.Duration { return func() time.Duration { return d } }

func TestOnlyAReadOfAPlainHostGoesUnwatched(t *testing.T) {
	for o, want := range map[*Options]bool{{PlainRead: true}: false, {Repeatable: true}: true} {
		a := prepare(t, nil, *o)
		if hooks := httptrace.ContextClientTrace(a.request.Context()) != nil; hooks != want {
			t.Errorf("%+v: hooks %t", o, hooks)
		}
	}
}

func TestPlainHosts(t *testing.T) {
	at := func(host string) *url.URL { return &url.URL{Scheme: "http", Host: host} }
	answer := func(status int) *http.Response { return &http.Response{StatusCode: status, ProtoMajor: 1} }
	a, b := at("a.invalid"), at("b.invalid")
	for name, c := range map[string]struct {
		next           Result
		same, recovers bool // whether a is plain after next, and after one more success
	}{
		"a success":              {Result{Resp: answer(200)}, true, true},
		"a failure":              {Result{Resp: answer(503)}, false, true},
		"no response":            {Result{}, false, true},
		"a Transport further in": {Result{Resp: answer(200), Delegated: true}, false, false},
		"a wrapped error body":   {Result{Resp: answer(503), foreignBody: true}, false, false},
	} {
		var hosts PlainHosts
		hosts.Learn(a, false, &Result{Resp: answer(200)})
		if !hosts.Has(a) || hosts.Has(b) || hosts.Has(at("")) {
			t.Fatal("want only the host that answered to be plain")
		}
		hosts.Learn(a, true, &c.next)
		same := hosts.Has(a)
		hosts.Learn(a, same, &Result{Resp: answer(200)})
		if same != c.same || hosts.Has(a) != c.recovers {
			t.Errorf("after %s it is plain: %t, and after a further success: %t", name, same, hosts.Has(a))
		}
	}
}

func TestAttemptEndsOnceWithItsBody(t *testing.T) {
	ends := 0
	a := prepare(t, nil, Options{Base: answer(io.NopCloser(strings.NewReader("data"))), OnEnd: func() { ends++ }})
	r, ctx := a.Send(), a.request.Context()
	if r.Err != nil || ctx.Err() != nil || ends != 0 {
		t.Fatalf("got %v, with the context at %v and %d ends", r.Err, ctx.Err(), ends)
	}
	_, _ = io.ReadAll(r.Resp.Body)
	if ctx.Err() == nil || ends != 1 {
		t.Error("the end of the body did not end the attempt")
	}
	if r.Resp.Body.Close(); ends != 1 {
		t.Errorf("%d ends", ends)
	}
}

func TestLookingAheadLosesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const text = "the quick brown fox"
		for seed := range uint64(300) {
			gaps, rng := rand.New(rand.NewPCG(seed, 1)), rand.New(rand.NewPCG(seed, 2))
			b := bodyOver(drip(text, func() time.Duration { return time.Duration(gaps.IntN(300)) * time.Millisecond }))
			start := time.Now()
			for range rng.IntN(4) {
				seen := b.Start(rng.IntN(30), time.Duration(rng.IntN(700))*time.Millisecond)
				if rng.IntN(2) == 0 {
					seen, _ = io.ReadAll(io.LimitReader(b.Peek(true), rng.Int64N(30)))
				}
				if !strings.HasPrefix(text, string(seen)) || time.Since(start) > MaxWait {
					t.Fatalf("seed %d: saw %q after %v", seed, seen, time.Since(start))
				}
			}
			if err := iotest.TestReader(b, []byte(text)); err != nil {
				t.Fatalf("seed %d: %v", seed, err)
			}
		}
	})
}

func TestParkKeepsWhatFits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for name, c := range map[string]struct {
			source io.ReadCloser
			kept   int
			err    error
		}{
			"the longest": {io.NopCloser(strings.NewReader(strings.Repeat("x", MaxKept))), MaxKept, nil},
			"too long":    {io.NopCloser(strings.NewReader(strings.Repeat("x", 2*MaxKept))), MaxKept + 1, errCutShort},
		} {
			b := bodyOver(c.source)
			b.Park(MaxWait)
			if got, err := io.ReadAll(b); len(got) != c.kept || !errors.Is(err, c.err) {
				t.Errorf("%s: kept %d bytes, then %v", name, len(got), err)
			}
		}
		b := bodyOver(drip("slow", every(400*time.Millisecond)))
		b.Park(time.Hour)
		if got, err := io.ReadAll(b); string(got) != "sl" || !errors.Is(err, io.ErrUnexpectedEOF) {
			t.Errorf("kept %q, then %v", got, err)
		}
		time.Sleep(time.Second) // for the drip to end
	})
}

func TestStallBreaksOffABodyThatIgnoresItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		silent, _ := io.Pipe()
		r := send(t, nil, Options{Base: answer(silent), Stall: time.Second})
		if _, err := io.ReadAll(r.Resp.Body); !os.IsTimeout(err) {
			t.Errorf("got %v", err)
		}
	})
}

func TestUploadHoldsOffAStallButNotATimeout(t *testing.T) {
	slowServer := tripper(func(req *http.Request) (*http.Response, error) {
		for err := error(nil); err == nil; time.Sleep(900 * time.Millisecond) {
			_, err = req.Body.Read(make([]byte, 1))
		}
		return answer(nil)(req)
	})
	for o, fails := range map[*Options]bool{{Stall: time.Second}: false, {Stall: time.Second / 2}: true, {Timeout: time.Second}: true} {
		synctest.Test(t, func(t *testing.T) {
			o.Base = slowServer
			if err := send(t, drip("data", every(time.Minute)), *o).Err; os.IsTimeout(err) != fails {
				t.Errorf("%+v: got %v", o, err)
			}
		})
	}
}

// A conn is only compared, and asked for its network.
type conn struct {
	net.Conn
	addr net.Addr
}

func (c *conn) RemoteAddr() net.Addr { return c.addr }

func TestWatchStopsResends(t *testing.T) {
	one, other, third := &conn{addr: new(net.TCPAddr)}, &conn{addr: new(net.TCPAddr)}, &conn{addr: new(net.TCPAddr)}
	defer func(was string) { unsafeResender = was }(unsafeResender)
	for name, c := range map[string]struct {
		conns                     []*conn
		repeatable, aside, answer bool
		safeTransport             bool // it never resends after PROTOCOL_ERROR
		want                      error
	}{
		"one refusal":             {conns: []*conn{one, one}},
		"two refusals":            {conns: []*conn{one, one, one}, want: neterr.ErrRefused},
		"a move":                  {conns: []*conn{one, other}, want: neterr.ErrDropped},
		"a safe transport's move": {conns: []*conn{one, other}, safeTransport: true},
		"a read's move":           {conns: []*conn{one, other}, repeatable: true},
		"a read's second move":    {conns: []*conn{one, other, third}, repeatable: true, want: neterr.ErrDropped},
		"a move over QUIC":        {conns: []*conn{{addr: new(net.UDPAddr)}, {addr: new(net.UDPAddr)}}},
		"after an answer":         {conns: []*conn{one, other}, answer: true},
		"a side request's move":   {conns: []*conn{one, other}, aside: true},
	} {
		unsafeResender = "wire.TestWatchStopsResends"
		if c.safeTransport {
			unsafeResender = "another function"
		}
		a := prepare(t, nil, Options{Base: answer(nil), Repeatable: c.repeatable})
		ctx := a.request.Context()
		if c.aside {
			ctx = a.Aside(ctx)
		}
		if trace := httptrace.ContextClientTrace(ctx); trace != nil {
			for _, conn := range c.conns {
				trace.GotConn(httptrace.GotConnInfo{Conn: conn})
				trace.WroteHeaderField(":method", nil)
				if c.answer {
					trace.GotFirstResponseByte()
				}
			}
		}
		if got := context.Cause(a.request.Context()); !errors.Is(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestUnsent(t *testing.T) {
	failure, refused := errors.New("it broke"), &net.OpError{Op: "dial", Err: errors.New("refused")}
	for name, c := range map[string]struct {
		dials, connects, closes bool
		err                     error
		want                    bool
	}{
		"nothing is known":       {err: failure},
		"no connection":          {dials: true, err: failure, want: true},
		"a dial with no hooks":   {err: refused, want: true},
		"a dial after a send":    {dials: true, connects: true, err: refused},
		"closed unread":          {closes: true, err: failure, want: true},
		"closed after a send":    {dials: true, connects: true, closes: true, err: failure},
		"a refused stream":       {dials: true, connects: true, err: errors.New("stream error: stream ID 1; REFUSED_STREAM"), want: true},
		"a server's word for it": {dials: true, connects: true, err: errors.New(`malformed HTTP response "stream error: ; REFUSED_STREAM"`)},
	} {
		r := send(t, strings.NewReader("data"), Options{Base: tripper(func(req *http.Request) (*http.Response, error) {
			trace := httptrace.ContextClientTrace(req.Context())
			if c.dials {
				trace.GetConn("")
			}
			if c.connects {
				trace.GotConn(httptrace.GotConnInfo{})
			}
			if c.closes {
				req.Body.Close()
			}
			return nil, c.err
		})})
		if r.Unsent != c.want {
			t.Errorf("%s: Unsent is %t", name, !c.want)
		}
	}
}

func TestStallIsTimedFromEachRead(t *testing.T) {
	for _, idle := range []time.Duration{0, time.Second / 3, time.Minute} {
		synctest.Test(t, func(t *testing.T) {
			source, server := io.Pipe()
			go func() { _, _ = server.Write([]byte("x")) }()
			r := send(t, nil, Options{Base: answer(source), Stall: time.Second})
			_, _ = r.Resp.Body.Read(make([]byte, 1))
			time.Sleep(idle)
			start := time.Now()
			if _, err := r.Resp.Body.Read(make([]byte, 1)); !os.IsTimeout(err) || time.Since(start) != time.Second {
				t.Errorf("idle for %v: got %v after %v", idle, err, time.Since(start))
			}
		})
	}
}
