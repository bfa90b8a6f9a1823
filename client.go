package retry

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/retry/retry/internal/limit"
	"github.com/retry/retry/internal/wire"
)

// A Client fetches whole response bodies. It retries as a [Transport] does, and
// also when a body breaks midway. Its errors hold no URL; a status of 300 or more
// is a [*StatusError], wrapped with the reason if the Client gave up retrying it.
//
// The zero value is ready, and safe for concurrent use. Do not change or copy it
// after first use.
type Client struct {
	// HTTP sends the requests; nil means [http.DefaultClient]. If it has a
	// Transport of this package, the two make MaxAttempts between them.
	HTTP *http.Client
	// Policy overrides that Transport's, in the fields that are not zero.
	Policy Policy
	// MaxBodyBytes is the largest body accepted, 64 MiB unless positive.
	MaxBodyBytes int64

	silence time.Duration
	pacer   Pacer // used if HTTP brings no Transport of ours
}

const (
	defaultMaxBodyBytes = 64 << 20
	defaultSilence      = 10 * time.Second
)

// NewClient returns a Client that makes at most rps attempts a second, in bursts of
// burst; unless both are positive, every request fails. An attempt fails if the
// server is silent for 10s. Time in the limiter does not count towards that.
func NewClient(rps float64, burst int) *Client {
	var limiter RateLimiter = rate.NewLimiter(min(rate.Limit(rps), rate.Inf), burst)
	if limit.ValidateBucket(rps, burst) != nil { // that one would hang, or admit everything
		limiter = NewWeighted(rate.Limit(rps), burst)
	}
	return &Client{HTTP: &http.Client{Transport: &Transport{Limiter: limiter}}, silence: defaultSilence}
}

// Do sends req under ctx and returns the response's body.
func (c *Client) Do(ctx context.Context, req *http.Request) ([]byte, error) {
	if req == nil {
		return nil, errors.New("retry: nil Request")
	}
	s := settingsOf(ctx)
	policy := c.Policy
	if s.policy != nil {
		policy = *s.policy
		policy.inherit(&c.Policy)
	}
	s.policy, s.client = &policy, c

	client := http.DefaultClient
	if c.HTTP != nil {
		client = c.HTTP
	}
	if _, ours := client.Transport.(*Transport); !ours {
		wrapped := *client
		wrapped.Transport = &Transport{Transport: client.Transport, Policy: Policy{Pacer: &c.pacer}, implicit: true}
		client = &wrapped
	}
	s.gaveUp = new(atomic.Pointer[error])
	resp, err := client.Do(req.WithContext(s.attach(ctx)))
	if err != nil {
		return nil, withoutURL(err)
	}
	defer resp.Body.Close()
	if resp.StatusCode < http.StatusOK { // an upgraded connection has no end to read to
		return nil, &StatusError{StatusCode: resp.StatusCode, Header: resp.Header}
	}
	if why := s.gaveUp.Load(); why != nil {
		if last, ok := as[*StatusError](*why); ok && last.StatusCode == resp.StatusCode {
			return nil, *why
		}
	}
	if err := CheckResponse(resp); err != nil {
		return nil, err
	}
	return wire.ReadAll(resp.Body)
}

// load reads a response's body as part of its attempt.
func (c *Client) load(body *wire.Body, size int64) error {
	maxBytes := c.MaxBodyBytes
	if maxBytes <= 0 {
		maxBytes = defaultMaxBodyBytes
	}
	err := body.Load(size, maxBytes, c.silence)
	if errors.Is(err, wire.ErrTooLarge) {
		return Unretryable(err)
	}
	return err
}

// Get returns the body at url.
func (c *Client) Get(ctx context.Context, url string) ([]byte, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, withoutURL(err)
	}
	return c.Do(ctx, req)
}

// FetchJSON decodes the body at url into out.
func (c *Client) FetchJSON(ctx context.Context, url string, out any) error {
	body, err := c.Get(ctx, url)
	if err != nil {
		return err
	}
	if err := json.Unmarshal(body, out); err != nil {
		return fmt.Errorf("retry: decoding the response: %w", err)
	}
	return nil
}

// A Result is the outcome for one URL of [Client.FetchAll].
type Result struct {
	URL  string
	Body []byte
	Err  error
}

// FetchAll gets the urls with that many workers, or one if workers is not positive.
// It returns a Result for each URL, in order, even when ctx ends.
func (c *Client) FetchAll(ctx context.Context, urls []string, workers int) []Result {
	results := make([]Result, len(urls))
	var taken atomic.Int64
	var wg sync.WaitGroup
	for range min(max(workers, 1), len(urls)) {
		wg.Go(func() {
			for i := taken.Add(1) - 1; i < int64(len(urls)); i = taken.Add(1) - 1 {
				body, err := c.Get(ctx, urls[i])
				results[i] = Result{URL: urls[i], Body: body, Err: err}
			}
		})
	}
	wg.Wait()
	return results
}
