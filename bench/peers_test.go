package bench

import (
	"context"
	"net/http"
	"time"

	awsretry "github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/aws/smithy-go/middleware"
	smithyhttp "github.com/aws/smithy-go/transport/http"
	"github.com/failsafe-go/failsafe-go/failsafehttp"
	"github.com/hashicorp/go-retryablehttp"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/sim"
)

// peerAttempts is our default, and go-retryablehttp's.
const peerAttempts = 5

// A library wraps a base transport in its retries.
type library struct {
	name string
	wrap sim.Client
}

var (
	ourLibrary = library{"retry", func(base http.RoundTripper) http.RoundTripper {
		return &retry.Transport{Transport: base}
	}}
	unpacedLibrary = library{"DisablePacing", func(base http.RoundTripper) http.RoundTripper {
		return &retry.Transport{Transport: base, DisablePacing: true}
	}}
	retryablehttpLibrary = library{"go-retryablehttp", func(base http.RoundTripper) http.RoundTripper {
		return &retryablehttp.RoundTripper{Client: quietRetryablehttp(base)}
	}}
	// failsafe-go has no backoff by default, so it gets go-retryablehttp's, and jitter.
	failsafeLibrary = library{"failsafe-go", func(base http.RoundTripper) http.RoundTripper {
		return failsafehttp.NewRoundTripper(base, failsafehttp.NewRetryPolicyBuilder().
			WithMaxAttempts(peerAttempts).WithBackoff(time.Second, 30*time.Second).WithJitterFactor(0.25).Build())
	}}
	awsLibrary = library{"AWS SDK adaptive", awsAdaptive}
)

func quietRetryablehttp(base http.RoundTripper) *retryablehttp.Client {
	client := retryablehttp.NewClient()
	client.HTTPClient, client.Logger = &http.Client{Transport: base}, nil
	return client
}

// awsAdaptive runs the SDK's own retry middleware around requests. It does not rewind
// a body, which the simulated servers never read.
func awsAdaptive(base http.RoundTripper) http.RoundTripper {
	mode := awsretry.NewAdaptiveMode(func(o *awsretry.AdaptiveModeOptions) {
		o.StandardOptions = append(o.StandardOptions, func(o *awsretry.StandardOptions) { o.MaxAttempts = peerAttempts })
	})
	loop := awsretry.NewAttemptMiddleware(awsRetryer{mode}, func(req any) any { return req })
	send := middleware.FinalizeHandlerFunc(func(_ context.Context, in middleware.FinalizeInput) (out middleware.FinalizeOutput, _ middleware.Metadata, err error) {
		resp, err := base.RoundTrip(in.Request.(*http.Request))
		if err == nil {
			if err = retry.CheckResponse(resp); err != nil {
				err = &smithyhttp.ResponseError{Response: &smithyhttp.Response{Response: resp}, Err: err}
			}
		}
		return middleware.FinalizeOutput{Result: resp}, middleware.Metadata{}, err
	})
	return tripperFunc(func(req *http.Request) (*http.Response, error) {
		out, _, err := loop.HandleFinalize(req.Context(), middleware.FinalizeInput{Request: req}, send)
		if err != nil {
			return nil, err
		}
		return out.Result.(*http.Response), nil
	})
}

// awsRetryer lets the adaptive limiter run in virtual time. The limiter polls, and
// a wait that rounds to zero would have it spin on a clock that never moves.
type awsRetryer struct{ *awsretry.AdaptiveMode }

func (r awsRetryer) GetAttemptToken(ctx context.Context) (func(error) error, error) {
	return r.AdaptiveMode.GetAttemptToken(&tickingContext{Context: ctx})
}

// A tickingContext moves the clock when it is waited on twice in one instant.
type tickingContext struct {
	context.Context
	last time.Time
}

func (c *tickingContext) Done() <-chan struct{} {
	if time.Now().Equal(c.last) {
		time.Sleep(time.Nanosecond)
	}
	c.last = time.Now()
	return c.Context.Done()
}
