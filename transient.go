package retry

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/header"
	"github.com/retry/retry/internal/neterr"
	"github.com/retry/retry/internal/pace"
	"github.com/retry/retry/internal/wire"
)

// Transient is a [Transport]'s default ShouldRetry. It accepts 408, 429, 500, 502 to
// 504, 520 to 524, 529, a 413 with a Retry-After, a 400 or 403 that says throttled, and
// transport errors that are not known to be permanent. X-Should-Retry and
// Stripe-Should-Retry overrule an error status. Whether the request is safe to repeat
// is decided afterwards.
//
// It never reads the body. Given the response that ShouldRetry got, it also knows what
// the Transport found in the error code, and what IsThrottle said.
func Transient(_ *http.Request, resp *http.Response, err error) bool {
	if err != nil {
		return !inspect(err).final && !neterr.Permanent(err)
	}
	if resp == nil {
		return false
	}
	if n := noteOn(resp); n.resp != nil {
		return n.transient
	}
	return judgeStatus(resp.StatusCode, resp.Header, nil).retry
}

// IsTransient reports whether err is a timeout, a refused, reset or dropped connection
// or stream, a [*StatusError] that [Transient] accepts, or is marked as worth retrying.
// It suits Policy.RetryIf.
func IsTransient(err error) bool {
	f := inspect(err)
	switch {
	case f.final || f.marked:
		return !f.final
	case f.status != nil:
		return f.status.transient || f.answer.retry
	}
	return neterr.Broken(err)
}

// A verdict is the one judgement of an attempt, made after the user's hooks. Retrying,
// write safety, pacing and refunds all go by it.
type verdict struct {
	outcome pace.Kind     // what it shows of the service
	retry   bool          // another attempt is wanted, and is safe
	err     error         // the failure; set if retry is
	wait    time.Duration // that the server asked for, or header.Absent
	signal  header.Signal // what the response said about limits

	noEffect bool // the request certainly changed nothing
	refund   bool // it was refused for its rate, so its cost is not owed
	ranLong  bool // it lasted for Policy.ResetAfter
}

// success is the verdict on an attempt that was served, and said nothing about limits.
var success = verdict{outcome: pace.Served, wait: header.Absent, signal: header.Parse(http.StatusOK, nil, time.Now)}

// judgeStatus returns the verdict on a response before any hook has had its say.
func judgeStatus(status int, h http.Header, bodyStart []byte) (v verdict) {
	v.outcome, v.signal = pace.Served, header.Parse(status, h, time.Now)
	if header.MayHaveCode(status) {
		coded := v.signal // a copy, since ReadCode moves its receiver to the heap
		coded.ReadCode(status, h, bodyStart)
		v.signal = coded
	}
	v.wait = v.signal.Wait()
	if status < http.StatusBadRequest {
		return v
	}
	switch {
	case v.signal.Final: // no retry would change it, so it is an answer
	case status == http.StatusServiceUnavailable: // even with a Retry-After, it may have had an effect
		v.outcome = pace.Busy
	case v.signal.Throttled:
		v.outcome, v.noEffect = pace.Throttled, true
	case status == http.StatusRequestEntityTooLarge && v.wait != header.Absent: // too large for now
		v.outcome, v.noEffect = pace.Failed, true
	case neterr.FailedStatus(status):
		v.outcome = pace.Failed
	}
	v.retry = v.outcome != pace.Served
	if invited, stated := header.ShouldRetry(h); stated {
		v.retry, v.noEffect = invited, v.noEffect || invited
	}
	v.noEffect = v.noEffect && !v.signal.PartlyApplied
	v.refund = v.signal.Throttled && !v.signal.PartlyApplied
	return v
}

// verdict returns what f, which comes from err, shows of the service. If ctx has ended it
// asks for a retry, so that the retrier gives up with both errors, and is then complete.
// Otherwise it leaves retry to the caller.
func (f *failure) verdict(ctx context.Context, err error) (v verdict, complete bool) {
	v = verdict{outcome: pace.Failed, signal: success.signal}
	if f.status != nil {
		v = f.answer
		if !f.marked {
			v.settle()
		}
	}
	reason := ended(ctx)
	switch {
	case errors.Is(reason, context.DeadlineExceeded):
		v.outcome = pace.Expired
	case reason != nil || f.exhausted || errors.Is(err, ErrQuotaExceeded) || errors.Is(err, ErrOverloaded):
		v.outcome = pace.Unknown
	case f.throttled || f.status == nil && f.after > 0:
		v.outcome = pace.Throttled
	}
	v.err, v.wait, v.refund, v.retry = err, f.after, v.refund || f.throttled, reason != nil
	return v, v.retry
}

// settle makes a failure that is not worth retrying an answer, which teaches the Pacer nothing.
func (v *verdict) settle() {
	if !v.retry && (v.outcome > pace.Served || v.signal.Final) {
		v.outcome, v.signal = pace.Served, success.signal
	}
}

// judge gives the call its verdict on the latest attempt.
func (c *call) judge(ctx context.Context) {
	complete := false
	if c.latest.Err != nil {
		complete = c.judgeError(ctx, c.latest.Err)
	} else {
		c.judgeResponse(ctx, c.latest.Resp)
	}
	if c.latest.Delegated { // the Transport further in does the pacing
		c.verdict.outcome = pace.Unknown
	}
	if c.verdict.retry && !complete {
		c.decideRetry(ctx)
	}
}

// judgeError says whether a transport error is worth retrying, if that is safe. It reports
// whether the verdict is complete, because ctx has ended.
func (c *call) judgeError(ctx context.Context, err error) (complete bool) {
	f, v := inspect(err), &c.verdict
	if *v, complete = f.verdict(ctx, err); complete {
		return true
	}
	v.retry, v.noEffect = !f.final && !neterr.Permanent(err), c.latest.Unsent
	if !v.retry {
		v.outcome = pace.Unknown
	}
	if c.ShouldRetry != nil {
		v.retry = c.ShouldRetry(c.req, nil, err)
	}
	// An inner Transport's ErrExhausted is no bar here: decideRetry asks what that one did.
	f.exhausted = f.exhausted && !c.latest.Delegated
	v.retry = v.retry && !c.retrier.mustStop(&f)
	v.settle()
	return false
}

// judgeResponse says whether the latest response is worth retrying, if that is safe.
func (c *call) judgeResponse(ctx context.Context, resp *http.Response) {
	hooked := c.IsThrottle != nil || c.ShouldRetry != nil
	if resp.StatusCode < http.StatusBadRequest && !hooked && !header.MayAnnounce(resp.Header) {
		c.verdict = success // as most are, and this is quicker
		return
	}
	start, effectUnknown := c.readCode(ctx)
	c.verdict = judgeStatus(resp.StatusCode, resp.Header, start)
	v := &c.verdict
	v.retry, v.noEffect = v.retry || c.stillRunning(resp), v.noEffect && !effectUnknown
	if c.IsThrottle != nil {
		if wait, ok := c.IsThrottle(c.latest.View()); ok {
			v.throttle(wait)
		}
	}
	if redirectedBeneath(c.req, resp) {
		v.noEffect, v.refund = false, false
	}
	transient := v.retry
	if c.ShouldRetry != nil {
		view := c.latest.View()
		note{transient: transient}.attach(view)
		v.retry = c.ShouldRetry(c.req, view, nil)
	}
	v.settle()
	if v.retry {
		v.err = &StatusError{StatusCode: resp.StatusCode, Header: resp.Header, Body: start, transient: transient}
	}
}

// redirectedBeneath reports whether resp answers the GET with which the inner transport
// followed a redirect of the write req. It then says nothing of req's effect. A 307 or 308
// keeps the method, and passes the write on undone.
func redirectedBeneath(req *http.Request, resp *http.Response) bool {
	return resp.Request.Response != req.Response && resp.Request.Method != req.Method
}

// maxWriteCodeWait is how long the body of a 429 may take, if a write's retry depends on it.
const maxWriteCodeWait = 10 * time.Second

// readCode returns the start of the latest response's body, if an error code can be there.
// effectUnknown is whether a 429 stalled or broke before it could say that it was partly applied.
func (c *call) readCode(ctx context.Context) (start []byte, effectUnknown bool) {
	status := c.latest.Resp.StatusCode
	if !header.MayHaveCode(status) {
		return nil, false
	}
	body := c.latest.Body()
	start = body.Start(header.CodeBytes, clock.Left(ctx)/2)
	if c.repeatable || status != http.StatusTooManyRequests || !header.Unfinished(start) {
		return start, false
	}
	arrived := body.Await(header.CodeBytes, min(maxWriteCodeWait, clock.Left(ctx)/2))
	start = body.Start(header.CodeBytes, 0)
	return start, !arrived && header.Unfinished(start)
}

// throttle makes v the verdict on a refusal that IsThrottle named.
func (v *verdict) throttle(wait time.Duration) {
	v.outcome, v.retry, v.noEffect, v.refund = pace.Throttled, true, true, true
	v.signal.Throttled, v.signal.Final, v.signal.PartlyApplied = true, false, false
	if wait > 0 {
		v.signal.Delay = max(v.signal.Delay, wait)
	}
	v.wait = v.signal.Wait()
}

// decideRetry withdraws a retry that is unsafe, impossible, an inner Transport's
// business, or vetoed by RetryIf.
func (c *call) decideRetry(ctx context.Context) {
	v := &c.verdict
	leftToInner := c.latest.InnerDecided || c.latest.Delegated && c.standIn
	v.retry = (c.repeatable || v.noEffect) && c.body.Replayable() && !leftToInner
	if retryIf := c.retrier.policy.RetryIf; v.retry && retryIf != nil {
		c.fillBody(clock.Left(ctx) / 2)
		v.retry = retryIf(v.err)
		v.settle()
	}
}

// fillBody gives the verdict's error the start of the latest response's body, if there is one.
func (c *call) fillBody(wait time.Duration) {
	if status, ok := errors.AsType[*StatusError](c.verdict.err); ok && c.latest.Resp != nil {
		status.Body = c.latest.Body().Start(statusBodyBytes, wait)
	}
}

// stillRunning reports whether resp is a 409 to a keyed retry, which says that an
// earlier attempt is still being processed: the Idempotency-Key draft, "Error Handling".
func (c *call) stillRunning(resp *http.Response) bool {
	if resp.StatusCode != http.StatusConflict || !hasIdempotencyKey(c.req) || c.uncertain == nil && !c.latest.Resent {
		return false
	}
	invited, stated := header.ShouldRetry(resp.Header)
	return invited || !stated
}

// conflictsWithItself reports whether the latest attempt failed a precondition that an
// earlier one may have made false by succeeding. Its response then proves nothing.
func (c *call) conflictsWithItself() bool {
	resp := c.latest.Resp
	if c.uncertain == nil || resp == nil {
		return false
	}
	conditional := c.req.Header.Get("If-Match") != "" || c.req.Header.Get("If-None-Match") != ""
	return resp.StatusCode == http.StatusPreconditionFailed || resp.StatusCode == http.StatusConflict && conditional
}

// onlyReads reports whether a method is safe in RFC 9110's sense: it changes nothing.
func onlyReads(method string) bool {
	switch method {
	case "", http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace, "QUERY":
		return true
	}
	return false
}

// An exception is a request that takes effect each time, although its method says otherwise.
type exception struct {
	method, parameter, value string
	unlessHeader             string // with which the server refuses a repeat
}

var exceptions = []exception{
	// Azure Storage: learn.microsoft.com/rest/api/storageservices/append-block.
	{http.MethodPut, "comp", "appendblock", "X-Ms-Blob-Condition-Appendpos"},
}

// idempotent reports whether req is safe to repeat by its method or its key.
func idempotent(req *http.Request) bool {
	if onlyReads(req.Method) || hasIdempotencyKey(req) {
		return true
	}
	return (req.Method == http.MethodPut || req.Method == http.MethodDelete) && !slices.ContainsFunc(exceptions, func(e exception) bool {
		return req.Method == e.method && strings.EqualFold(req.URL.Query().Get(e.parameter), e.value) && req.Header.Get(e.unlessHeader) == ""
	})
}

func hasIdempotencyKey(req *http.Request) bool {
	for _, name := range wire.IdempotencyKeys {
		// An entry with no values is net/http's way to say so without sending a key.
		if values, ok := req.Header[name]; ok && (len(values) == 0 || strings.TrimSpace(values[0]) != "") {
			return true
		}
	}
	return false
}
