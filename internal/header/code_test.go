package header

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"encoding/xml"
	"net/http"
	"strings"
	"testing"
	"time"
)

// A reading is what a caller takes from a Signal.
type reading struct {
	throttled, final, partlyApplied bool
	wait                            time.Duration
}

func read(status int, headers string, body []byte) reading {
	h := fromLines(headers)
	s := Parse(status, h, noon)
	s.ReadCode(status, h, body)
	return reading{s.Throttled, s.Final, s.PartlyApplied, s.Wait()}
}

func throttleOf(wait time.Duration) reading { return reading{throttled: true, wait: wait} }

var (
	plainError = reading{wait: Absent}
	throttle   = throttleOf(Absent)
	hopeless   = reading{final: true, wait: Absent}
	halfDone   = reading{throttled: true, partlyApplied: true, wait: Absent}
)

const secondaryLimit = `{"message":"Slow down","documentation_url":"https://docs.github.com/rest/overview/rate-limits-for-the-rest-api#about-secondary-rate-limits"}`

var codeCases = []struct {
	name          string
	status        int
	headers, body string
	want          reading
}{
	{"AWS header", 400, "X-Amzn-ErrorType: ThrottlingException", "", throttle},
	{"AWS header with a URL", 400, "X-Amzn-ErrorType: ThrottlingException:http://internal.amazon.com/coral/x/", "", throttle},
	{"AWS header with both", 400, "X-Amzn-ErrorType: aws.x#TooManyRequestsException:http://x/#y", "", throttle},
	{"AWS query header", 403, "X-Amzn-Query-Error: RequestThrottled;Sender", "", throttle},
	{"AWS other header", 400, "X-Amzn-ErrorType: ValidationException:http://x/#Throttling", "", plainError},
	{"AWS type", 400, "", `{"__type":"com.amazonaws.dynamodb.v20120810#ProvisionedThroughputExceededException"}`, throttle},
	{"AWS code", 400, "x-amz-retry-after: 1500", `{"message":"Rate exceeded","code":"Throttling"}`, throttleOf(1500 * time.Millisecond)},
	{"AWS REST XML", 400, "", "\ufeff<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<Error><Code>SlowDown</Code></Error>", throttle},
	{"AWS query XML", 400, "", `<ErrorResponse xmlns="https://iam.amazonaws.com/doc/2010-05-08/"><Error><Type>Sender</Type><Code> Throttling </Code></Error></ErrorResponse>`, throttle},
	{"AWS EC2 XML", 400, "", `<Response><Errors><Error><Code>RequestLimitExceeded</Code></Error></Errors></Response>`, throttle},
	{"AWS longer code", 400, "", `<Error><Code>ThrottlingPolicyInvalid</Code></Error>`, plainError},

	{"Google rate", 403, "", `{"error":{"errors":[{"reason":"other"},{"domain":"usageLimits","reason":"userRateLimitExceeded"}],"code":403}}`, throttle},
	{"Google details", 403, "", `{"error":{"status":"PERMISSION_DENIED","details":[{"reason":"RATE_LIMIT_EXCEEDED"}]}}`, throttle},
	{"Google status", 403, "", `{"error":{"status":"RESOURCE_EXHAUSTED"}}`, throttle},
	{"Google delay", 429, "", `{"error":{"details":[{"violations":[{"quotaId":"RequestsPerMinute"}]},{"retryDelay":"34s"}]}}`, throttleOf(34 * time.Second)},
	{"Google delay and header", 429, "Retry-After: 2", `{"error":{"details":[{"retryDelay":"34s"}]}}`, throttleOf(2 * time.Second)},
	{"Google daily", 403, "", `{"error":{"errors":[{"reason":"dailyLimitExceeded"}]}}`, hopeless},
	{"Google daily by name", 429, "", `{"error":{"details":[{"metadata":{"quota_limit":"defaultPerDayPerProject"},"reason":"RATE_LIMIT_EXCEEDED"}]}}`, hopeless},
	{"Google daily violation", 429, "", `{"error":{"details":[{"violations":[{"quotaId":"GenerateRequestsPerDayPerProjectPerModel"}]}]}}`, hopeless},
	{"Google permission", 403, "", `{"error":{"errors":[{"reason":"forbidden"}]}}`, plainError},

	{"GitHub", 403, "X-RateLimit-Remaining: 14\nX-RateLimit-Reset: 900", secondaryLimit, throttleOf(time.Minute)},
	{"GitHub 429", 429, "", secondaryLimit, throttleOf(time.Minute)},
	{"GitHub with a delay", 403, "Retry-After: 5\nX-RateLimit-Remaining: 0\nX-RateLimit-Reset: 20", secondaryLimit, throttleOf(5 * time.Second)},
	{"GitHub spent", 403, "X-RateLimit-Remaining: 0\nX-RateLimit-Reset: 20", secondaryLimit, throttleOf(20 * time.Second)},
	{"GitHub abuse", 403, "", `{"documentation_url":"https://developer.github.com/v3/#abuse-rate-limits"}`, throttleOf(time.Minute)},
	{"GitHub message", 403, "", `{"message":"You have exceeded a secondary rate limit. Please wait."}`, throttleOf(time.Minute)},
	{"GitHub permission", 403, "", `{"message":"Must have admin rights","documentation_url":"https://docs.github.com/rest"}`, plainError},

	{"OpenAI credit", 429, "", `{"error":{"type":"insufficient_quota","param":null,"code":"insufficient_quota"}}`, hopeless},
	{"OpenAI rate", 429, "", `{"error":{"type":"requests","code":"rate_limit_exceeded"}}`, throttle},
	{"Anthropic spend cap", 429, "", `{"type":"error","error":{"type":"rate_limit_error","details":{"error_code":"enforced_spend_limit_reached"}}}`, hopeless},

	{"Elasticsearch update", 429, "", `{"took":9,"updated":1000,"deleted":0,"failures":[{"status":429}]}`, halfDone},
	{"Elasticsearch delete", 429, "", `{"deleted":12345678,"failures":[]}`, halfDone},
	{"Elasticsearch reindex", 429, "", `{"took":9,"created":3,"failures":[{"cause":"` + strings.Repeat("x", CodeBytes), halfDone},
	{"Elasticsearch did nothing", 429, "", `{"took":9,"updated":0,"deleted":0,"failures":[{"status":429}]}`, throttle},
	{"a time of creation", 429, "", `{"created":1800014400}`, throttle},

	{"echo in a message", 400, "", `{"message":"Bad title: You have exceeded a secondary rate limit"}`, plainError},
	{"echo in an object", 400, "", `{"input":{"code":"Throttling","error":{"code":"insufficient_quota"}}}`, plainError},
	{"echo in an array", 400, "", `[{"code":"Throttling"}]`, plainError},
	{"echo in a key", 429, "", `{"error/code":"insufficient_quota"}`, throttle},
	{"echo of an array", 403, "", `{"error":{"errors":{"[]":{"reason":"rateLimitExceeded"}}}}`, plainError},
	{"echo of a header", 400, "", `{"X-Amzn-Errortype":"Throttling"}`, plainError},
	{"echo of XML in JSON", 400, "", `{"message":"<Error><Code>Throttling</Code></Error>"}`, plainError},
	{"echo in an element", 400, "", `<Error><Message><Code>Throttling</Code></Message></Error>`, plainError},
	{"echo in a second value", 400, "", `{} {"code":"Throttling"}`, plainError},
	{"plain text", 400, "", `Throttling`, plainError},

	{"after deep nesting", 400, "", `{"input":` + strings.Repeat("[", 900) + strings.Repeat("]", 900) + `,"n":1e999,"code":"Throttling"}`, throttle},
	{"past the bound", 400, "", `{"message":"` + strings.Repeat("x", CodeBytes) + `","code":"Throttling"}`, plainError},
	{"another status", 500, "X-Amzn-ErrorType: Throttling", `{"code":"Throttling"}`, plainError},
}

func zipped(body string) []byte {
	var b bytes.Buffer
	w := gzip.NewWriter(&b)
	_, _ = w.Write([]byte(body))
	_ = w.Close()
	return b.Bytes()
}

func TestReadCode(t *testing.T) {
	for _, c := range codeCases {
		if got := read(c.status, c.headers, []byte(c.body)); got != c.want {
			t.Errorf("%s: got %+v, want %+v", c.name, got, c.want)
		}
		// The stream lacks its checksum, as one that was cut off does.
		z := zipped(c.body)
		if got := read(c.status, c.headers, z[:len(z)-8]); got != c.want {
			t.Errorf("%s, zipped: got %+v, want %+v", c.name, got, c.want)
		}
	}
}

// A code counts from the byte that ends it, and no sooner.
func TestReadCodeOfABodyCutAnywhere(t *testing.T) {
	for _, c := range []struct{ throughCode, rest string }{
		{`{"a":[1,{"b":null}],"code":"Throttling"`, `,"message":"Rate exceeded"}`},
		{`<Error><Code>Throttling</Code>`, `<Message>Rate exceeded</Message></Error>`},
	} {
		body := c.throughCode + c.rest
		for n := range len(body) + 1 {
			if got, want := read(400, "", []byte(body[:n])).throttled, n >= len(c.throughCode); got != want {
				t.Errorf("%s: throttled is %v, want %v", body[:n], got, want)
			}
		}
	}
}

func FuzzReadCode(f *testing.F) {
	for _, c := range codeCases {
		if len(c.body) < 500 {
			f.Add(c.headers, []byte(c.body))
		}
	}
	f.Add("", zipped(secondaryLimit))
	f.Fuzz(func(t *testing.T, headers string, body []byte) {
		if got := read(http.StatusForbidden, headers, body); got.final && got.throttled || got.wait < Absent {
			t.Fatalf("got %+v", got)
		}
		// Whatever a user sent means nothing when the server echoes it.
		asString, _ := json.Marshal(map[string]string{"detail": string(body)})
		asElement, _ := xml.Marshal(struct {
			XMLName xml.Name `xml:"Error"`
			Message string
		}{Message: string(body)})
		echoes := [][]byte{asString, asElement}
		if json.Valid(body) {
			echoes = append(echoes, []byte(`{"input":`+string(body)+`}`))
		}
		for _, echo := range echoes {
			if got := read(http.StatusBadRequest, "", echo); got != plainError {
				t.Fatalf("%s: got %+v", echo, got)
			}
		}
	})
}
