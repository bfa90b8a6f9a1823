package retry

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/limit"
	"github.com/retry/retry/internal/neterr"
	"github.com/retry/retry/internal/replay"
	"github.com/retry/retry/internal/resume"
	"github.com/retry/retry/internal/wire"
)

// A Transport is an [http.RoundTripper] that paces, limits and retries requests.
// The zero value is ready, and safe for concurrent use. Do not change or copy it
// after first use.
//
// A request that is neither idempotent by its method nor carries an Idempotency-Key
// is sent again only if the server throttled it, invited a retry, or provably did
// not process it. A body is sent again only through GetBody or from a regular
// *os.File, and is never buffered.
//
// On giving up, RoundTrip returns the last response with a nil error, unless the
// last attempt had none or the context has ended. Before a backoff, up to 256 KiB
// of a response move to memory; if that response is returned after all, a longer
// or stalled body ends in an error.
//
// When the body of a GET breaks, its Read asks for the rest and carries on, if the
// response has a strong validator and net/http did not decompress it.
type Transport struct {
	// Transport makes each attempt; nil means [http.DefaultTransport]. A signer or
	// token source belongs here, where it runs after the waits.
	Transport http.RoundTripper
	// Limiter, if set, must admit every attempt. Its refusal is not retried.
	Limiter RateLimiter
	// Policy sets the attempts and the backoff. See also [WithPolicy].
	Policy Policy
	// AttemptTimeout, if positive, bounds the time from leaving the Limiter to the
	// response's headers. It never cuts a body.
	AttemptTimeout time.Duration
	// StallTimeout, if positive, bounds any silence of the server: before the headers,
	// and while a Read of the body waits. An upload that moves is not silence, and
	// neither is the time between Reads.
	StallTimeout time.Duration
	// HedgeAfter, if positive, sends a second copy of a GET or HEAD that has no headers
	// back after that long. The first good answer wins, and the other is cancelled.
	// Copies pay the Limiter and add at most a tenth to the attempts. None is sent to a
	// service that is being paced or is failing.
	HedgeAfter time.Duration
	// ShouldRetry, if set, replaces [Transient]. It may read up to 256 KiB of the
	// body, waiting a second at most if the status is 400 or more, and the caller still
	// gets all of it. It cannot make a request safe to repeat.
	ShouldRetry func(*http.Request, *http.Response, error) bool
	// IsThrottle, if set, names further responses, of any status, as refusals for rate
	// that had no effect. Like a 429 they are paced, and sent again whatever the method.
	// wait is zero if unknown. It may read the body as ShouldRetry may.
	IsThrottle func(*http.Response) (wait time.Duration, ok bool)
	// Idempotent, if set, names further requests as safe to repeat.
	Idempotent func(*http.Request) bool
	// OnWait, if set, is told of each attempt that spent a millisecond or more
	// waiting for the pace, a slot or the Limiter.
	OnWait func(context.Context, time.Duration)
	// MaxInFlight, if positive, bounds the attempts under way for each key (see
	// [WithKey]). One counts until its body is closed or read to its end.
	MaxInFlight int
	// DisablePacing turns off all that a [Pacer] does, the retry budget included.
	// Each request still obeys its own Retry-After, and every attempt counts towards
	// the default of 5.
	DisablePacing bool

	pacer    Pacer
	inFlight limit.Slots
	copies   hedgeBudget
	plain    wire.PlainHosts
}

// Default returns a Transport over [http.DefaultTransport] that obeys all the limiters.
func Default(limiters ...RateLimiter) *Transport { return Custom(nil, limiters...) }

// Custom returns a Transport over base that obeys all the limiters.
func Custom(base http.RoundTripper, limiters ...RateLimiter) *Transport {
	t := &Transport{Transport: base}
	if len(limiters) > 0 {
		t.Limiter = MultiLimiters(limiters...)
	}
	return t
}

// CloseIdleConnections closes those of the inner transport, if it can.
func (t *Transport) CloseIdleConnections() {
	if base, ok := cmp.Or(t.Transport, http.DefaultTransport).(interface{ CloseIdleConnections() }); ok {
		base.CloseIdleConnections()
	}
}

// RoundTrip implements [http.RoundTripper].
func (t *Transport) RoundTrip(req *http.Request) (*http.Response, error) {
	return t.roundTrip(req, nil)
}

// roundTrip makes a call. f is nil unless a Client is calling.
func (t *Transport) roundTrip(req *http.Request, f *fetch) (*http.Response, error) {
	var c call
	c.Transport, c.fetch, c.req, c.body = t, f, req, replay.New(req)
	defer c.close()
	if req.URL == nil {
		return nil, errors.New("retry: nil Request.URL")
	}
	c.nest()
	c.configure()
	c.retrier.start()
	return c.run(c.req.Context())
}

// A call is one request on its way through a Transport. This file has its loop, whose
// steps are in admit.go, send.go and transient.go.
type call struct {
	route
	req  *http.Request
	body replay.Body

	// configure sets these.
	inherited
	base       http.RoundTripper
	standIn    bool // the Transport is a Client's own, which leaves retrying to any beneath it
	settings   settings
	repeatable bool // req is safe to send again after it may have had an effect
	retrier    retrier

	pass      pass         // of the next attempt, until that is sent
	latest    result       // of the last attempt; the call must close its response, or hand it over
	verdict   verdict      // on it
	uncertain *wire.Result // of the first of a write that may have had an effect; its Err is how it failed

	forRest     bool   // req asks for the rest of a body, which the reader of that body will check
	unresumable string // the validator of a body that a Client has tried to resume
}

// A route is what a call passes through.
type route struct {
	*Transport
	fetch *fetch   // nil unless a Client is calling
	outer *attempt // of the Transport above this one that the call carries out, or nil
}

// inherited has the settings that a Transport takes from one above it, if its own are not set.
type inherited struct{ stall, hedgeAfter, maxWait time.Duration }

// nest takes the request over if it is an attempt of a Transport above this one, so that
// attempts do not multiply. Any other request that shares such an attempt's context, as
// a signer's for a token does, has nothing to do with that attempt.
func (c *call) nest() {
	ctx := c.req.Context()
	outer, ok := ctx.Value(attemptKey{}).(*attempt)
	if !ok {
		return
	}
	theirs, ours := outer.of, c.req
	if theirs.Method != ours.Method || theirs.URL.Host != ours.URL.Host || theirs.URL.Path != ours.URL.Path {
		c.req = c.req.WithContext(outer.Aside(ctx))
		return
	}
	outer.Delegated.Store(true)
	if outer.pass.leaveGate != nil {
		outer.pass.leaveGate() // our own attempts take it, after our waits
	}
	c.outer, c.fetch = outer, cmp.Or(c.fetch, outer.fetch)
}

// configure merges the settings, the context's over the Client's over the Transport's.
func (c *call) configure() {
	var above inherited
	if c.outer != nil {
		above = c.outer.inherited
	}
	c.stall, c.hedgeAfter = cmp.Or(c.StallTimeout, above.stall), cmp.Or(c.HedgeAfter, above.hedgeAfter)
	c.maxWait = cmp.Or(max(c.Policy.MaxWait, 0), above.maxWait)
	c.base, c.standIn = c.Transport.Transport, c.fetch != nil && c.Transport == &c.fetch.client.standIn
	if c.standIn {
		c.base = c.fetch.base
	}
	c.base = cmp.Or(c.base, http.DefaultTransport)
	c.settings = settingsOf(c.req.Context())
	p := &c.retrier.policy
	*p = c.Policy
	p.MaxWait = c.maxWait
	if c.fetch != nil {
		p.override(&c.fetch.client.Policy)
	}
	if c.settings.policy != nil {
		p.override(c.settings.policy)
	}
	p.ResetAfter = 0
	p.fillDefaults()
	c.repeatable = idempotent(c.req) || c.Idempotent != nil && c.Idempotent(c.req)
	pace := &c.retrier.pace
	if !c.DisablePacing {
		pace.join(cmp.Or(p.Pacer, &c.pacer), p, c.settings.key)
		pace.call.Host, pace.call.Request = c.req.URL.Host, c.req
	}
	if own := &c.pacer.counts; pace.counts[1] != own {
		pace.counts[0] = own
	}
	if c.outer != nil {
		pace.takeOver(c.outer.offer)
	}
}

// run is the loop of every HTTP request. [Policy.loop] takes the same steps for a function.
func (c *call) run(ctx context.Context) (*http.Response, error) {
	v := &c.verdict
	for {
		if refusal := c.admit(ctx); refusal != nil {
			return c.giveUp(ctx, refusal)
		}
		c.send(ctx)
		c.judge(ctx)
		if v.refund {
			c.latest.paid.Refund()
		}
		advice := c.retrier.pace.report(v)
		c.shareHold(ctx, advice.Hold)
		if !v.retry && c.conflictsWithItself() {
			c.latest.Close()
			c.latest.Result, c.retrier.last = *c.uncertain, c.uncertain.Err
			return c.giveUp(ctx, errUncertain)
		}
		if !v.retry && c.readBody() {
			c.judge(ctx) // the body broke
		}
		if !v.retry {
			return c.handOver(), c.latest.Err
		}
		if reason := c.backOff(ctx, advice.Excused); reason != nil {
			return c.giveUp(ctx, reason)
		}
	}
}

var errUncertain = exhausted("the resend failed a precondition, perhaps because an earlier attempt succeeded")

// readBody makes the body of a final response resumable, and under a Client reads it as
// part of the attempt. It reports whether that failed, and so became the attempt's error.
func (c *call) readBody() (broke bool) {
	resp := c.latest.Resp
	if resp == nil || resp.StatusCode/100 != 2 || c.forRest {
		return false
	}
	// The outermost Transport resumes, so that what lies beneath it sees each request.
	// But under a Client the innermost reads the body, since it is the one that retries.
	if c.outer == nil || c.fetch != nil {
		if extent, ok := resume.ExtentOf(c.req, resp); ok && extent.Validator != c.unresumable {
			d := &download{route: c.route, tally: c.retrier.tally}
			d.Start(c.req, resp.Body, &extent)
			resp.Body, c.unresumable = d, extent.Validator
		}
	}
	if c.fetch == nil {
		return false
	}
	err := c.fetch.load(resp)
	if err != nil {
		c.latest.Resp, c.latest.Err = nil, neterr.FromConnection(err)
		if c.outer != nil { // it never saw the response, and might take the request for unsent
			c.outer.InnerDecided.Store(true)
		}
	}
	return err != nil
}

// backOff waits for the retry that the verdict asks for, or returns the reason for giving
// up. It frees the connection and the slot, but keeps the response: that is the call's
// result if no retry can be sent.
func (c *call) backOff(ctx context.Context, excused bool) error {
	v := &c.verdict
	delay, reason := c.retrier.next(ctx, v, excused)
	from := clock.Now()
	if reason != nil {
		return reason
	}
	if c.latest.Resp != nil {
		const shortest = wire.MaxWait / 4 // a body can trail its headers by a round trip
		c.latest.Body().Park(max(delay, min(shortest, clock.Left(ctx)/2)))
		c.fillBody(0)
	}
	if c.uncertain == nil && !v.noEffect && !onlyReads(c.req.Method) {
		c.uncertain = &wire.Result{Resp: c.latest.Resp, Err: v.err}
	}
	return c.retrier.backOff(ctx, from, delay)
}

// giveUp ends a call that wanted another attempt. Its result is the latest response, if
// there is one, the context has not ended, and the caller is not the reader of a body.
func (c *call) giveUp(ctx context.Context, reason error) (*http.Response, error) {
	err := c.retrier.giveUp(reason)
	if c.latest.Resp == nil || ended(ctx) != nil || c.forRest {
		return nil, err
	}
	why, _ := errors.AsType[*stopped](err)
	note{transient: IsTransient(c.retrier.last), gaveUp: why, retried: c.retrier.backedOff}.attach(c.latest.Resp)
	return c.handOver(), nil
}

// handOver returns the latest response, if there is one, which is now the caller's to close.
func (c *call) handOver() *http.Response {
	resp := c.latest.Resp
	if c.fetch != nil && resp != nil && resp.StatusCode >= http.StatusMultipleChoices {
		c.latest.Body().Park(wire.MaxWait) // http.Client would wait without end for a redirect's body
	}
	c.latest.Resp = nil
	return resp
}

// close releases all that was not handed to the caller, even after a panic.
func (c *call) close() {
	c.body.Close()
	c.pass.giveBack()
	c.retrier.pace.abandon()
	c.latest.Close()
	if c.outer != nil && (c.retrier.backedOff || c.retrier.attempts == 0 || c.latest.InnerDecided) {
		c.outer.InnerDecided.Store(true)
	}
}

// A download is a body that can be resumed, with what it takes to carry on its call.
type download struct {
	resume.Reader
	route route
	tally tally
}

func (d *download) Read(p []byte) (int, error) { return d.Reader.Read(p, d.fetchRest) }

// fetchRest is a [resume.Fetch]. It takes the break as the failure of the latest
// attempt, and goes on with the loop from there.
func (d *download) fetchRest(rest *http.Request, cause error, progressed bool) (*http.Response, error) {
	ctx, failure := rest.Context(), neterr.FromConnection(cause)
	c := call{route: d.route, req: rest, forRest: true}
	defer c.close()
	c.configure()
	c.retrier.tally, c.latest.Err = d.tally, failure
	if progressed {
		c.retrier.restart()
	}
	c.judge(ctx)
	if !c.verdict.retry || ended(ctx) != nil {
		return nil, cause
	}
	if reason := c.backOff(ctx, false); reason != nil {
		return nil, c.retrier.giveUp(reason)
	}
	resp, err := c.run(ctx)
	d.tally = c.retrier.tally
	if why, gaveUp := errors.AsType[*stopped](err); gaveUp {
		return nil, &stopped{reason: why.reason, attempts: why.attempts, last: fmt.Errorf("%w, and then %w", failure, why.last)}
	} else if err != nil {
		return nil, cause
	}
	return resp, nil
}
