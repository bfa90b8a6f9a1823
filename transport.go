package retry

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync/atomic"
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
	return t.roundTrip(req, t.Transport, nil)
}

// roundTrip sends req through base. f is nil unless a Client is calling.
func (t *Transport) roundTrip(req *http.Request, base http.RoundTripper, f *fetch) (*http.Response, error) {
	var c call
	c.route = route{t, cmp.Or(base, http.DefaultTransport), f, t.StallTimeout, t.HedgeAfter, max(t.Policy.MaxWait, 0)}
	c.req, c.body = req, replay.New(req)
	c.standIn = f != nil && t == &f.client.standIn
	defer c.close()
	if req.URL == nil {
		return nil, errors.New("retry: nil Request.URL")
	}
	c.nest()
	c.configure()
	c.retrier.start()
	return c.run(c.req.Context())
}

// A call is one request on its way through a Transport. The rest of this file follows
// it in order, and transient.go has how its attempts are judged.
type call struct {
	route
	req        *http.Request
	body       replay.Body
	settings   settings
	repeatable bool     // req is safe to send again after it may have had an effect
	outer      *attempt // of the Transport above this one that req carries out, or nil
	standIn    bool     // the Transport is a Client's own, which leaves retrying to any beneath it
	wholeOnly  bool     // do not resume the response's body
	forRest    bool     // req asks for the rest of a body, which the reader of that body will check

	retrier retrier

	waiting      *attempt // being admitted
	latest       *attempt // the last that was sent; earlier ones hold nothing but memory
	uncertain    *attempt // the first of a write that failed, but may have had an effect
	uncertainErr error    // how that one failed
	throttled    bool     // the latest failure was a refusal for rate
	handedOver   bool     // latest's response is the caller's to close
}

// A route is where a call's attempts go, and how.
type route struct {
	*Transport
	base                       http.RoundTripper
	fetch                      *fetch        // nil unless a Client is calling
	stall, hedgeAfter, maxWait time.Duration // the Transport's, or else those of one above it
}

// An attempt is one send of a call's request. It is also the context of that send, and
// so the token by which a Transport further in knows that it is nested.
type attempt struct {
	wire.Attempt
	of    *http.Request // the call's request
	route route
	tally tally // the call's, kept for a body that may be resumed

	pass  *pass  // nil if the call has no limits
	offer *offer // nil unless the call has a shared Pacer

	// Once sent, it has one of these.
	resp *http.Response
	err  error

	innerDecided atomic.Bool // the Transport further in retried the request, or would not send it
}

type attemptKey struct{}

// Value implements [context.Context].
func (a *attempt) Value(key any) any {
	if key == (attemptKey{}) {
		return a
	}
	return a.Attempt.Value(key)
}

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
	outer.Delegate()
	if outer.pass != nil && outer.pass.leaveGate != nil {
		outer.pass.leaveGate() // our own attempts take it, after our waits
	}
	c.outer = outer
	c.fetch = cmp.Or(c.fetch, outer.route.fetch)
	c.stall, c.hedgeAfter = cmp.Or(c.stall, outer.route.stall), cmp.Or(c.hedgeAfter, outer.route.hedgeAfter)
	c.maxWait = cmp.Or(c.maxWait, outer.route.maxWait)
}

// configure merges the policies, the context's over the Client's over the Transport's.
func (c *call) configure() {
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
		pace.call.Request = c.req
	}
	if own := &c.pacer.counts; pace.counts[1] != own {
		pace.counts[0] = own
	}
	if c.outer != nil {
		pace.takeOver(c.outer.offer)
	}
}

// run is the loop of every HTTP request. [Policy.run] takes the same steps for a function.
func (c *call) run(ctx context.Context) (*http.Response, error) {
	for {
		if refusal := c.admit(ctx); refusal != nil {
			return c.giveUp(ctx, refusal)
		}
		c.send(ctx)
		v := c.judge(ctx)
		excused := c.report(ctx, &v)
		if !v.retry && c.conflictsWithItself() {
			return c.giveUpUncertain(ctx)
		}
		if !v.retry && c.readBody() {
			v = c.judge(ctx) // the body broke
		}
		if !v.retry {
			return c.handOver()
		}
		if reason := c.backOff(ctx, &v, excused); reason != nil {
			return c.giveUp(ctx, reason)
		}
	}
}

// admit prepares the next attempt, and waits until it may leave.
func (c *call) admit(ctx context.Context) (err error) {
	if ctx.Err() != nil {
		return limit.ContextError(ctx)
	}
	if c.waiting, err = c.newAttempt(); err != nil {
		return err
	}
	if c.OnWait != nil {
		defer c.reportWait(ctx, clock.Now())
	}
	if !c.hasLimits() {
		return c.retrier.pace.admit(ctx, c.retrier.startBy())
	}
	return c.passLimits(ctx, c.waiting, &c.retrier.pace)
}

func (c *call) newAttempt() (*attempt, error) {
	a := &attempt{of: c.req, route: c.route}
	// Only our own loop repeats a PUT or DELETE that may have had an effect. It has to know
	// that in order to read a 412, and MaxAttempts must hold for a caller who opts out.
	keyed := !onlyReads(c.req.Method) && hasIdempotencyKey(c.req)
	oursToRepeat := !keyed && (c.req.Method == http.MethodPut || c.req.Method == http.MethodDelete)
	err := a.Prepare(a, c.req, &c.body, wire.Options{
		Base: c.base, Repeatable: c.repeatable && !oursToRepeat, Keyed: keyed, Abortable: c.hedges(),
		Timeout: c.AttemptTimeout, Stall: c.stall,
	})
	if err != nil {
		return nil, err
	}
	return a, nil
}

func (c *call) reportWait(ctx context.Context, since clock.Instant) {
	if waited := clock.Now().Sub(since); waited >= time.Millisecond {
		c.OnWait(ctx, waited)
	}
}

// hasLimits reports whether an attempt may have to wait for anything but the pace.
func (c *call) hasLimits() bool {
	return c.Limiter != nil || c.MaxInFlight > 0 || c.fetch != nil && c.fetch.gate != nil
}

// limitRequest describes the call to the user's limiters.
func (c *call) limitRequest() limit.Request {
	key := cmp.Or(c.settings.key, c.req.URL.Host)
	return limit.Request{Key: key, Cost: c.settings.cost, MaxHold: c.retrier.policy.MaxRetryAfter, WithKey: WithKey}
}

// passLimits takes a through the learned pace and then the user's limits. A spent quota
// refuses before anything waits, and quotas are charged only when a is about to leave.
func (c *call) passLimits(ctx context.Context, a *attempt, pace *pacing) error {
	request, startBy := c.limitRequest(), c.retrier.startBy()
	limiters := limit.Resolve(limit.GateOf(c.Limiter), request.Key)
	defer limiters.Release()
	if err := limiters.Check(ctx, request); err != nil {
		return err
	}
	a.pass = new(pass)
	for {
		if err := pace.admit(ctx, startBy); err != nil {
			return err
		}
		if err := c.awaitLimits(ctx, a.pass, limiters, startBy); err != nil {
			return err
		}
		if pace.leave() {
			break
		}
		a.pass.giveBack() // the pace changed meanwhile, so it queues again
	}
	if err := limiters.Charge(ctx, request); err != nil {
		return err
	}
	if p := a.pass; p.freeSlot != nil || p.leaveGate != nil {
		stop := context.AfterFunc(c.req.Context(), p.release) // a cancelled caller may never close the body
		a.OnEnd = func() { stop(); p.release() }
	}
	return nil
}

// awaitLimits waits for a slot, a Client's gate and the limiters, until startBy if that is
// not zero. The limiters come last: tokens earned during another wait would leave in a burst.
func (c *call) awaitLimits(ctx context.Context, p *pass, limiters limit.Plan, startBy clock.Instant) (err error) {
	c.retrier.pace.count(waiting, 1)
	defer c.retrier.pace.count(waiting, -1)
	endsFirst := startBy != 0 && startBy.Sub(clock.Now()) < clock.Left(ctx)
	if endsFirst {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, startBy.Sub(clock.Now()))
		defer cancel()
	}
	request := c.limitRequest()
	if c.MaxInFlight > 0 {
		p.freeSlot, err = c.inFlight.Acquire(ctx, request.Key, c.MaxInFlight)
	}
	if err == nil && c.fetch != nil && c.fetch.gate != nil {
		p.leaveGate, err = c.fetch.gate(ctx)
	}
	if err == nil {
		p.paid, err = limiters.Wait(ctx, request)
	}
	if endsFirst && errors.Is(err, context.DeadlineExceeded) {
		return errMaxElapsed
	}
	return err
}

// A pass is what an attempt has taken from the user's limits.
type pass struct {
	paid                limit.Payments
	freeSlot, leaveGate func() // nil if none was taken; safe to call twice
}

// release frees the slot, and the place in a Client's gate.
func (p *pass) release() {
	if p.freeSlot != nil {
		p.freeSlot()
	}
	if p.leaveGate != nil {
		p.leaveGate()
	}
}

// giveBack returns all of a pass that will not be used. It does nothing to a nil pass.
func (p *pass) giveBack() {
	if p != nil {
		p.release()
		p.paid.Refund()
	}
}

// abandon releases an attempt that will not be sent.
func (a *attempt) abandon() {
	a.pass.giveBack()
	a.Close()
}

// send sends the attempt that was admitted, which becomes the latest.
func (c *call) send(ctx context.Context) {
	c.latest, c.waiting = c.waiting, nil
	c.retrier.begin()
	// net/http's own transport has no Transport in it.
	if _, last := c.base.(*http.Transport); !last && c.retrier.policy.Pacer != nil && !c.DisablePacing {
		c.latest.offer = c.retrier.pace.offer()
		defer c.retrier.pace.takeBack(c.latest.offer)
	}
	if c.hedges() {
		c.sendHedged(ctx)
	} else {
		c.latest.send()
	}
}

// send puts the attempt on the wire. Every request that really leaves passes here.
func (a *attempt) send() {
	a.resp, a.err = a.Send()
	if a.err != nil {
		return
	}
	var inner note // from a Transport further in, even one that did not know that it was nested
	if a.Delegated() || a.resp.StatusCode >= http.StatusBadRequest {
		inner = noteOn(a.resp)
	}
	if inner.retried {
		a.innerDecided.Store(true)
	}
	if sent := a.resp.Request; sent == nil || sent.URL == a.of.URL {
		a.resp.Request = a.of
	} else { // the inner transport's own, but not with a context that ends with the body
		a.resp.Request = sent.WithContext(a.of.Context())
	}
	if inner.gaveUp != nil {
		inner.attach(a.resp)
	}
}

// report gives the verdict to the pacer and the limiters. It returns whether the attempt
// is excused from the count.
func (c *call) report(ctx context.Context, v *verdict) (excused bool) {
	if v.refund && c.latest.pass != nil {
		c.latest.pass.paid.Refund()
	}
	advice := c.retrier.pace.report(v)
	if advice.hold > 0 && advice.hold <= c.retrier.policy.MaxRetryAfter {
		limiters := limit.Resolve(limit.GateOf(c.Limiter), c.limitRequest().Key)
		defer limiters.Release()
		limiters.Hold(ctx, advice.hold)
	}
	return advice.excused
}

// readBody makes the body of a final response resumable, and under a Client reads it as
// part of the attempt. It reports whether that failed, and so became the attempt's error.
func (c *call) readBody() (broke bool) {
	a := c.latest
	if a.resp == nil || a.resp.StatusCode/100 != 2 || c.forRest {
		return false
	}
	// The outermost Transport resumes, so that what lies beneath it sees each request.
	// But under a Client the innermost reads the body, since it is the one that retries.
	if !c.wholeOnly && (c.outer == nil || c.fetch != nil) {
		if reader := resume.New(c.req, a.resp, a); reader != nil {
			a.tally = c.retrier.tally
			a.resp.Body, c.wholeOnly = reader, true // if that fails, a retry need not try it again
		}
	}
	if c.fetch == nil {
		return false
	}
	if err := c.fetch.load(a.resp); err != nil {
		a.resp, a.err = nil, neterr.FromConnection(err)
		if c.outer != nil { // it never saw the response, and might take the request for unsent
			c.outer.innerDecided.Store(true)
		}
	}
	return a.err != nil
}

// backOff waits for the retry that v asks for, or returns the reason for giving up.
func (c *call) backOff(ctx context.Context, v *verdict, excused bool) error {
	delay, reason := c.retrier.next(ctx, v, excused)
	from := clock.Now()
	c.throttled = v.outcome == throttled
	if reason != nil {
		return reason
	}
	if c.latest != nil {
		c.park(ctx, v, delay)
	}
	return c.retrier.backOff(ctx, from, delay)
}

// park frees the latest attempt's connection and slot for a backoff of this length. It
// keeps the response, which is the call's result if no retry can be sent.
func (c *call) park(ctx context.Context, v *verdict, delay time.Duration) {
	a := c.latest
	if c.uncertain == nil && !v.noEffect && !onlyReads(c.req.Method) {
		c.uncertain, c.uncertainErr = a, v.err
	}
	if a.resp != nil {
		const shortest = wire.MaxWait / 4 // a body can trail its headers by a round trip
		a.Preview().Park(max(delay, min(shortest, clock.Left(ctx)/2)))
		fillBody(v.err, a.Preview(), 0)
	}
}

// giveUp ends a call that wanted another attempt. Its result is the latest response, if
// there is one and the context has not ended.
func (c *call) giveUp(ctx context.Context, reason error) (*http.Response, error) {
	err := c.retrier.giveUp(reason)
	a := c.latest
	if a == nil || a.resp == nil || ended(ctx) != nil {
		return nil, err
	}
	why, _ := neterr.As[*stopped](err)
	note{transient: IsTransient(c.retrier.last), throttled: c.throttled, gaveUp: why, retried: c.retrier.backedOff}.attach(a.resp)
	return c.handOver()
}

var errUncertain = exhausted("the resend failed a precondition, perhaps because an earlier attempt succeeded")

// giveUpUncertain ends the call with the failure that left its effect open.
func (c *call) giveUpUncertain(ctx context.Context) (*http.Response, error) {
	c.latest.Close()
	c.latest, c.retrier.last = c.uncertain, c.uncertainErr
	return c.giveUp(ctx, errUncertain)
}

// handOver returns the result of the latest attempt, whose response is now the caller's.
func (c *call) handOver() (*http.Response, error) {
	a := c.latest
	if a.resp != nil {
		if c.fetch != nil && a.resp.StatusCode >= http.StatusMultipleChoices {
			a.Preview().Park(wire.MaxWait) // http.Client would wait without end for a redirect's body
		}
		c.handedOver = true
	}
	return a.resp, a.err
}

// close releases all that was not handed to the caller, even after a panic.
func (c *call) close() {
	c.body.Close()
	c.retrier.pace.abandon()
	if c.waiting != nil {
		c.waiting.abandon()
	}
	if c.latest != nil && !c.handedOver {
		c.latest.Close()
	}
	if c.outer != nil && (c.retrier.backedOff || c.latest == nil || c.latest.innerDecided.Load()) {
		c.outer.innerDecided.Store(true)
	}
}

// FetchRest implements [resume.Fetcher] for the attempt whose body broke. It takes the
// break as a failure, and goes on with the loop from there.
func (a *attempt) FetchRest(rest *http.Request, cause error, progressed bool) (*http.Response, error) {
	ctx := rest.Context()
	c := call{route: a.route, req: rest, body: replay.New(rest), forRest: true}
	defer c.close()
	c.configure()
	c.retrier.tally = a.tally
	if progressed {
		c.retrier.restart()
	}
	failure := neterr.FromConnection(cause)
	if ended(ctx) != nil {
		return nil, cause
	}
	v := c.judgeError(ctx, failure)
	if v.retry {
		c.decideRetry(ctx, &v)
	}
	if !v.retry {
		return nil, cause
	}
	if reason := c.backOff(ctx, &v, false); reason != nil {
		return nil, c.retrier.giveUp(reason)
	}
	resp, err := c.run(ctx)
	a.tally = c.retrier.tally
	why, gaveUp := neterr.As[*stopped](err)
	if resp != nil && noteOn(resp).gaveUp != nil {
		why, gaveUp = noteOn(resp).gaveUp, true
		_ = resp.Body.Close()
	}
	switch {
	case gaveUp:
		return nil, &stopped{reason: why.reason, attempts: why.attempts, last: fmt.Errorf("%w, and then %w", failure, why.last)}
	case err != nil:
		return nil, cause
	}
	return resp, nil
}
