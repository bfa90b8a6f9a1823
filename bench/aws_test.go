package bench

import (
	"context"
	"crypto/md5"
	"encoding/json"
	"fmt"
	"net/http"
	"strconv"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/sqs"

	"github.com/retry/retry"
)

// The recipe of docs/sdk.md for aws-sdk-go-v2.

// awsTransport sends through the SDK's own client, which keeps its timeouts and its rules for redirects.
type awsTransport struct{ aws.HTTPClient }

func (t awsTransport) RoundTrip(req *http.Request) (*http.Response, error) { return t.Do(req) }

func newPacedSQS(cfg aws.Config) *sqs.Client {
	return sqs.NewFromConfig(cfg, func(o *sqs.Options) {
		o.RetryMaxAttempts = 10
		o.HTTPClient = &http.Client{
			Transport:     &retry.Transport{Transport: awsTransport{o.HTTPClient}, Policy: retry.Policy{MaxAttempts: 1}},
			CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		}
	})
}

var awsSDK = sdk{"aws-sdk-go-v2", connectSQS, answerAsSQS, bucketLimit}

// connectSQS makes its Config by hand, so that nothing looks for credentials or an endpoint.
func connectSQS(_ *testing.T, url string, base http.RoundTripper, withRecipe bool) sdkCall {
	cfg := aws.Config{
		Region: "us-east-1", BaseEndpoint: &url, HTTPClient: &http.Client{Transport: base},
		Credentials: aws.CredentialsProviderFunc(func(context.Context) (aws.Credentials, error) {
			return aws.Credentials{AccessKeyID: "TEST", SecretAccessKey: "test"}, nil
		}),
	}
	client := sqs.NewFromConfig(cfg)
	if withRecipe {
		client = newPacedSQS(cfg)
	}
	return func(ctx context.Context, job int) error {
		sent, err := client.SendMessage(ctx, &sqs.SendMessageInput{QueueUrl: aws.String(url + "/1/jobs"), MessageBody: aws.String(strconv.Itoa(job))})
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
