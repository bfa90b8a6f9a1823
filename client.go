package retry

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"time"

	"golang.org/x/time/rate"

	"github.com/retry/retry/internal/limit"
	"github.com/retry/retry/internal/neterr"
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

	standIn Transport // used if HTTP's is not a Transport of this package
}

const (
	defaultMaxBodyBytes = 64 << 20
	defaultStallTimeout = 10 * time.Second
)

// NewClient returns a Client that makes at most rps attempts a second, in bursts of
// burst; unless both are positive, every request fails. Its Transport has a
// StallTimeout of 10s.
func NewClient(rps float64, burst int) *Client {
	var limiter RateLimiter = rate.NewLimiter(min(rate.Limit(rps), rate.Inf), burst)
	if limit.ValidateBucket(rps, burst) != nil { // that one would hang, or admit everything
		limiter = NewWeighted(rate.Limit(rps), burst)
	}
	return &Client{HTTP: &http.Client{Transport: &Transport{Limiter: limiter, StallTimeout: defaultStallTimeout}}}
}

// Do sends req under ctx and returns the response's body. What [WithKey], [WithCost] and
// [WithPolicy] put in req's own context also counts, where ctx does not say otherwise.
func (c *Client) Do(ctx context.Context, req *http.Request) ([]byte, error) {
	if req == nil {
		return nil, errors.New("retry: nil Request")
	}
	_, body, err := c.do(ctx, req, nil)
	return body, err
}

// do is Do, and also returns the last response, closed, if there was one. Each attempt
// has a worker from g while it is on the wire, unless g is nil.
func (c *Client) do(ctx context.Context, req *http.Request, g gate) (*http.Response, []byte, error) {
	if own := settingsOf(req.Context()); own != (settings{}) {
		ctx = settingsOf(ctx).over(own).attach(ctx)
	}
	client := *cmp.Or(c.HTTP, http.DefaultClient)
	f := &fetch{client: c, base: client.Transport, gate: g}
	client.Transport = f
	resp, err := client.Do(req.WithContext(ctx))
	if err != nil {
		return nil, nil, neterr.WithoutURL(err)
	}
	defer resp.Body.Close()
	switch n := noteOn(resp); {
	case resp.StatusCode < http.StatusOK: // an upgraded connection has no end to read to
		return resp, nil, &StatusError{StatusCode: resp.StatusCode, Header: resp.Header}
	case n.gaveUp != nil && (resp.StatusCode >= http.StatusMultipleChoices || n.transient):
		return resp, nil, &stopped{reason: n.gaveUp.reason, attempts: n.gaveUp.attempts, last: takeStatus(resp)}
	case resp.StatusCode >= http.StatusMultipleChoices:
		return resp, nil, takeStatus(resp)
	}
	body, err := f.read(resp)
	return resp, body, err
}

// A fetch is one call of a Client. It is the RoundTripper of a copy of Client.HTTP, which
// follows the redirects and keeps the cookies.
type fetch struct {
	client *Client
	base   http.RoundTripper // Client.HTTP's own
	gate   gate
}

func (f *fetch) RoundTrip(req *http.Request) (*http.Response, error) {
	if t, ours := f.base.(*Transport); ours {
		return t.roundTrip(req, f)
	}
	return f.client.standIn.roundTrip(req, f)
}

// load replaces resp's body with a copy in memory.
func (f *fetch) load(resp *http.Response) error {
	defer resp.Body.Close()
	data, err := f.read(resp)
	resp.Body = loaded{io.NopCloser(bytes.NewReader(data)), data}
	return err
}

// A loaded is a body that is already in memory.
type loaded struct {
	io.ReadCloser
	data []byte
}

// read returns resp's whole body, unless that is larger than MaxBodyBytes.
func (f *fetch) read(resp *http.Response) ([]byte, error) {
	if body, ok := resp.Body.(loaded); ok {
		return body.data, nil
	}
	most := min(f.client.MaxBodyBytes, math.MaxInt64-1)
	if most <= 0 {
		most = defaultMaxBodyBytes
	}
	var data bytes.Buffer
	if resp.Body != http.NoBody {
		const trustedLength = 1 << 20 // a server's word on the length reserves no more than this
		data.Grow(int(min(max(resp.ContentLength, 0), most, trustedLength)) + bytes.MinRead)
	}
	n, err := data.ReadFrom(io.LimitReader(resp.Body, most+1))
	if n > most {
		err = Unretryable(fmt.Errorf("retry: response body is larger than MaxBodyBytes (%d)", most))
	}
	if err != nil {
		return nil, err
	}
	return data.Bytes(), nil
}

// A gate waits for one of [Client.FetchEach]'s workers. An attempt enters after the pace and
// before the limiters, and leaves when its body has been read. Only the first leave counts.
type gate func(context.Context) (leave func(), err error)

// Get returns the body at url.
func (c *Client) Get(ctx context.Context, url string) ([]byte, error) {
	_, body, err := c.get(ctx, url, nil)
	return body, err
}

func (c *Client) get(ctx context.Context, url string, g gate) (*http.Response, []byte, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, nil, neterr.WithoutURL(err)
	}
	return c.do(ctx, req, g)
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
