package bench

import (
	"cmp"
	"context"
	"crypto/md5"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awsretry "github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/aws/aws-sdk-go-v2/service/sqs"
	"github.com/aws/smithy-go"
	"github.com/aws/smithy-go/middleware"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/retry/retry"
)

// The recipe of docs/sdk.md for aws-sdk-go-v2.

func withAWSRetries(cfg aws.Config, policy retry.Policy) aws.Config {
	policy.Pacer = cmp.Or(policy.Pacer, new(retry.Pacer))
	loop := func(ctx context.Context, in middleware.FinalizeInput, next middleware.FinalizeHandler) (out middleware.FinalizeOutput, meta middleware.Metadata, err error) {
		req := in.Request.(*smithyhttp.Request)
		key := req.URL.Host + " " + middleware.GetOperationName(ctx)
		err = retry.Do(retry.WithKey(ctx, key), policy, func() (err error) {
			out, meta, err = next.HandleFinalize(ctx, middleware.FinalizeInput{Request: req.Clone()})
			wanted, ok := errors.AsType[*awsretry.MaxAttemptsError](err) // the SDK would have retried it
			switch {
			case !ok || req.RewindStream() != nil:
				return err
			case awsretry.IsErrorThrottles(awsretry.DefaultThrottles).IsErrorThrottle(err).Bool():
				return retry.Throttled(wanted.Err)
			}
			return retry.Retryable(wanted.Err)
		})
		return out, meta, err
	}
	cfg.RetryMaxAttempts = 1
	cfg.APIOptions = append(slices.Clip(cfg.APIOptions), func(stack *middleware.Stack) error {
		return stack.Finalize.Insert(middleware.FinalizeMiddlewareFunc("retry.Do", loop), "Retry", middleware.Before)
	})
	return cfg
}

var awsSDK = sdk{"aws-sdk-go-v2", connectSQS, answerAsSQS, bucketLimit}

// awsConfig is made by hand, so that nothing looks for credentials or an endpoint.
func awsConfig(url string, base http.RoundTripper) aws.Config {
	return aws.Config{
		Region: "us-east-1", BaseEndpoint: &url, HTTPClient: &http.Client{Transport: base},
		Credentials: aws.CredentialsProviderFunc(func(context.Context) (aws.Credentials, error) {
			return aws.Credentials{AccessKeyID: "TEST", SecretAccessKey: "test"}, nil
		}),
	}
}

func connectSQS(_ *testing.T, url string, base http.RoundTripper, withRecipe bool) sdkCall {
	cfg := awsConfig(url, base)
	if withRecipe {
		cfg = withAWSRetries(cfg, retry.Policy{})
	}
	return sendMessages(cfg)
}

func sendMessages(cfg aws.Config) sdkCall {
	client, queue := sqs.NewFromConfig(cfg), *cfg.BaseEndpoint+"/1/jobs"
	return func(ctx context.Context, job int) error {
		sent, err := client.SendMessage(ctx, &sqs.SendMessageInput{QueueUrl: &queue, MessageBody: aws.String(strconv.Itoa(job))})
		if err != nil {
			return err
		}
		return wantEcho(job, *sent.MessageId, nil)
	}
}

// answerAsSQS names a throttle only by the error code in a 400, with no delay. It also
// refuses a signature that has waited too long.
func answerAsSQS(w http.ResponseWriter, req *http.Request, a allowance) {
	var message struct{ MessageBody string }
	signedAt, err := time.Parse("20060102T150405Z", req.Header.Get("X-Amz-Date"))
	var code string
	switch {
	case err != nil || time.Since(signedAt) > 5*time.Minute:
		code = "RequestExpired"
	case a.wait > 0:
		code = "RequestThrottled"
	case json.NewDecoder(req.Body).Decode(&message) != nil:
		code = "InvalidMessageContents"
	default:
		fmt.Fprintf(w, `{"MessageId":%q,"MD5OfMessageBody":"%x"}`, message.MessageBody, md5.Sum([]byte(message.MessageBody)))
		return
	}
	w.WriteHeader(http.StatusBadRequest)
	fmt.Fprintf(w, `{"__type":"com.amazonaws.sqs#%s"}`, code)
}

// The last of these calls waits for ten minutes, which no signature would outlast.
func TestAWSSignsAfterTheWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		if r := awsSDK.run(t, inMemory, sdkWorkload{batch: batch{600, 600}, perSecond: 1}, true); len(r.lost) > 0 {
			t.Errorf("lost %d jobs, the first to: %v", len(r.lost), r.lost[0])
		}
	})
}

func TestAWSErrorsKeepTheirType(t *testing.T) {
	for code, want := range map[string]int{"QueueDoesNotExist": 1, "RequestTimeout": 3, "RequestThrottled": 3} {
		synctest.Test(t, func(t *testing.T) {
			requests := 0
			cfg := awsConfig(inMemory(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
				requests++
				w.WriteHeader(http.StatusBadRequest)
				fmt.Fprintf(w, `{"__type":%q}`, code)
			})))
			err := sendMessages(withAWSRetries(cfg, retry.Policy{MaxAttempts: 3}))(t.Context(), 1)
			if got, ok := errors.AsType[smithy.APIError](err); !ok || got.ErrorCode() != code || requests != want {
				t.Errorf("%s: got %v after %d requests, want %d", code, err, requests, want)
			}
		})
	}
}

// This is why the recipe is not a Transport.
func TestATransportKnowsAWSThrottlesButCannotResendTheBody(t *testing.T) {
	refused := refusedFor(time.Hour)
	url, base := overLoopback(t, http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) { answerAsSQS(w, req, refused()) }))
	transport := &retry.Transport{Transport: base}
	cfg := awsConfig(url, transport)
	cfg.Retryer = func() aws.Retryer { return aws.NopRetryer{} }
	err := sendMessages(cfg)(t.Context(), 1)
	if stats := transport.Stats(); err == nil || stats.Attempts != 1 || stats.Throttled != 1 {
		t.Errorf("got %v after %v", err, stats)
	}
}
