package bench

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/anthropics/anthropic-sdk-go/v2"
	anthropicoption "github.com/anthropics/anthropic-sdk-go/v2/option"
	"github.com/openai/openai-go/v4"
	openaioption "github.com/openai/openai-go/v4/option"

	"github.com/retry/retry"
)

// The recipes of docs/sdk.md for openai-go and anthropic-sdk-go.

func newModelClient(base http.RoundTripper, maxRetryAfter time.Duration) *http.Client {
	return &http.Client{Transport: &retry.Transport{
		Transport:    base,
		Policy:       retry.Policy{Base: 500 * time.Millisecond, Max: 8 * time.Second, Jitter: retry.EqualJitter, MaxRetryAfter: maxRetryAfter},
		StallTimeout: 10 * time.Minute,
		Idempotent:   func(*http.Request) bool { return true }, // as the SDK assumes
		ShouldRetry: func(req *http.Request, resp *http.Response, err error) bool {
			conflict := err == nil && resp.StatusCode == http.StatusConflict
			return retry.Transient(req, resp, err) || conflict && resp.Header.Get("X-Should-Retry") != "false"
		},
	}}
}

func newOpenAI(url string, base http.RoundTripper, withRecipe bool) openai.Client {
	options := []openaioption.RequestOption{openaioption.WithHTTPClient(&http.Client{Transport: base})}
	if withRecipe {
		options = []openaioption.RequestOption{
			openaioption.WithHTTPClient(newModelClient(base, 2*time.Minute)),
			openaioption.WithMaxRetries(0),
		}
	}
	return openai.NewClient(append(options, openaioption.WithBaseURL(url), openaioption.WithAPIKey("test"))...)
}

func newAnthropic(url string, base http.RoundTripper, withRecipe bool) anthropic.Client {
	options := []anthropicoption.RequestOption{anthropicoption.WithHTTPClient(&http.Client{Transport: base})}
	if withRecipe {
		options = []anthropicoption.RequestOption{
			anthropicoption.WithHTTPClient(newModelClient(base, time.Hour)),
			anthropicoption.WithMaxRetries(0),
			anthropicoption.WithRequestTimeout(2 * time.Hour), // which now spans the waits too
		}
	}
	return anthropic.NewClient(append(options,
		anthropicoption.WithoutEnvironmentDefaults(), anthropicoption.WithBaseURL(url), anthropicoption.WithAPIKey("test"))...)
}

var (
	openAISDK             = sdk{"openai-go", connectOpenAI, answerAsOpenAI, bucketLimit}
	openAIStreamingSDK    = sdk{"openai-go, streaming", connectOpenAIStreaming, answerAsOpenAI, bucketLimit}
	anthropicSDK          = sdk{"anthropic-sdk-go", connectAnthropic, answerAsAnthropic, bucketLimit}
	anthropicStreamingSDK = sdk{"anthropic-sdk-go, streaming", connectAnthropicStreaming, answerAsAnthropic, bucketLimit}
)

// Each job names itself as the model, and the mocks say that name back.

func chatParams(job int) openai.ChatCompletionNewParams {
	return openai.ChatCompletionNewParams{Model: strconv.Itoa(job), Messages: []openai.ChatCompletionMessageParamUnion{openai.UserMessage("hello")}}
}

func messageParams(job int) anthropic.MessageNewParams {
	return anthropic.MessageNewParams{
		Model: strconv.Itoa(job), MaxTokens: 16,
		Messages: []anthropic.MessageParam{anthropic.NewUserMessage(anthropic.NewTextBlock("hello"))},
	}
}

func connectOpenAI(_ *testing.T, url string, base http.RoundTripper, withRecipe bool) sdkCall {
	client := newOpenAI(url, base, withRecipe)
	return func(ctx context.Context, job int) error {
		completion, err := client.Chat.Completions.New(ctx, chatParams(job))
		if err != nil {
			return err
		}
		return wantEcho(job, completion.Choices[0].Message.Content, nil)
	}
}

func connectOpenAIStreaming(_ *testing.T, url string, base http.RoundTripper, withRecipe bool) sdkCall {
	client := newOpenAI(url, base, withRecipe)
	return func(ctx context.Context, job int) error {
		stream, text := client.Chat.Completions.NewStreaming(ctx, chatParams(job)), ""
		defer stream.Close()
		for stream.Next() {
			text += stream.Current().Choices[0].Delta.Content
		}
		return wantEcho(job, text, stream.Err())
	}
}

func connectAnthropic(_ *testing.T, url string, base http.RoundTripper, withRecipe bool) sdkCall {
	client := newAnthropic(url, base, withRecipe)
	return func(ctx context.Context, job int) error {
		message, err := client.Messages.New(ctx, messageParams(job))
		if err != nil {
			return err
		}
		return wantEcho(job, message.Content[0].Text, nil)
	}
}

func connectAnthropicStreaming(_ *testing.T, url string, base http.RoundTripper, withRecipe bool) sdkCall {
	client := newAnthropic(url, base, withRecipe)
	return func(ctx context.Context, job int) error {
		stream, text := client.Messages.NewStreaming(ctx, messageParams(job)), ""
		defer stream.Close()
		for stream.Next() {
			text += stream.Current().Delta.Text
		}
		return wantEcho(job, text, stream.Err())
	}
}

const (
	openAIEvent    = "data: {\"choices\":[{\"delta\":{\"content\":%q}}]}\n\n"
	anthropicEvent = "event: content_block_delta\ndata: {\"type\":\"content_block_delta\",\"delta\":{\"type\":\"text_delta\",\"text\":%q}}\n\n"
)

func answerAsOpenAI(w http.ResponseWriter, req *http.Request, a allowance) {
	w.Header().Set("X-Ratelimit-Limit-Requests", strconv.Itoa(a.limit))
	w.Header().Set("X-Ratelimit-Remaining-Requests", strconv.Itoa(a.remaining))
	w.Header().Set("X-Ratelimit-Reset-Requests", a.reset.Round(time.Millisecond).String())
	if a.wait > 0 {
		w.Header().Set("Retry-After", wholeSeconds(a.wait))
		w.WriteHeader(http.StatusTooManyRequests)
		fmt.Fprint(w, `{"error":{"type":"requests","code":"rate_limit_exceeded"}}`)
		return
	}
	echoModel(w, req, `{"choices":[{"message":{"content":%q}}]}`, openAIEvent, "data: [DONE]\n\n")
}

func answerAsAnthropic(w http.ResponseWriter, req *http.Request, a allowance) {
	w.Header().Set("Anthropic-Ratelimit-Requests-Limit", strconv.Itoa(a.limit))
	w.Header().Set("Anthropic-Ratelimit-Requests-Remaining", strconv.Itoa(a.remaining))
	w.Header().Set("Anthropic-Ratelimit-Requests-Reset", time.Now().Add(a.reset).UTC().Format(time.RFC3339))
	if a.wait > 0 {
		w.Header().Set("Retry-After", wholeSeconds(a.wait))
		w.WriteHeader(http.StatusTooManyRequests)
		fmt.Fprint(w, `{"type":"error","error":{"type":"rate_limit_error"}}`)
		return
	}
	echoModel(w, req, `{"content":[{"type":"text","text":%q}]}`, anthropicEvent, "event: message_stop\ndata: {\"type\":\"message_stop\"}\n\n")
}

// echoModel answers with the name of the request's model: whole, or as an event for each
// character. The formats have a verb for the text.
func echoModel(w http.ResponseWriter, req *http.Request, whole, event, lastEvent string) {
	var params struct {
		Model  string
		Stream bool
	}
	if err := json.NewDecoder(req.Body).Decode(&params); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	if !params.Stream {
		fmt.Fprintf(w, whole, params.Model)
		return
	}
	w.Header().Set("Content-Type", "text/event-stream")
	for _, character := range params.Model {
		fmt.Fprintf(w, event, string(character))
		w.(http.Flusher).Flush()
	}
	fmt.Fprint(w, lastEvent)
}

// The server holds each stream open until its first event has been read, and then cuts it.
func TestModelStreamsAreNeitherBufferedNorRepeated(t *testing.T) {
	type stream interface {
		Next() bool
		Err() error
		Close() error
	}
	for event, open := range map[string]func(url string, base http.RoundTripper) stream{
		openAIEvent: func(url string, base http.RoundTripper) stream {
			client := newOpenAI(url, base, true)
			return client.Chat.Completions.NewStreaming(t.Context(), chatParams(1))
		},
		anthropicEvent: func(url string, base http.RoundTripper) stream {
			client := newAnthropic(url, base, true)
			return client.Messages.NewStreaming(t.Context(), messageParams(1))
		},
	} {
		var requests atomic.Int64
		wasRead := make(chan struct{})
		s := open(overLoopback(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			requests.Add(1)
			w.Header().Set("Content-Type", "text/event-stream")
			fmt.Fprintf(w, event, "1")
			w.(http.Flusher).Flush()
			<-wasRead
			panic(http.ErrAbortHandler)
		})))
		first := s.Next()
		close(wasRead)
		if second := s.Next(); !first || second || s.Err() == nil || requests.Load() != 1 {
			t.Errorf("got events %t, %t and %v from %d requests, want one event and an error from one", first, second, s.Err(), requests.Load())
		}
		s.Close()
	}
}

// The SDKs' own delays outlast such an outage, and our default ones often do not.
func TestALoneModelCallOutlastsASecondOfErrors(t *testing.T) {
	for range 20 {
		synctest.Test(t, func(t *testing.T) {
			if r := openAISDK.run(t, inMemory, sdkWorkload{batch: batch{1, 1}, outage: time.Second}, true); len(r.lost) > 0 {
				t.Fatal(r.lost[0])
			}
		})
	}
}

func TestModelErrorsKeepTheirType(t *testing.T) {
	for _, c := range []struct {
		status            int
		code, shouldRetry string
		requests          int64
	}{
		{http.StatusTooManyRequests, "insufficient_quota", "", 1},
		{http.StatusBadRequest, "invalid", "", 1},
		{http.StatusConflict, "conflict", "false", 1},
		{http.StatusConflict, "conflict", "", 5},
		{http.StatusInternalServerError, "server_error", "", 5},
	} {
		synctest.Test(t, func(t *testing.T) {
			var requests int64
			url, base := inMemory(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
				requests++
				w.Header().Set("X-Should-Retry", c.shouldRetry)
				w.WriteHeader(c.status)
				fmt.Fprintf(w, `{"error":{"code":%q}}`, c.code)
			}))
			err := connectOpenAI(t, url, base, true)(t.Context(), 1)
			if got, ok := errors.AsType[*openai.Error](err); !ok || got.Code != c.code || requests != c.requests {
				t.Errorf("%+v: got %v after %d requests", c, err, requests)
			}
		})
	}
}
