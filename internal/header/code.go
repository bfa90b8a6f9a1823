package header

import (
	"net/http"
	"slices"
	"strings"
	"time"
)

// CodeBytes is how much of a body ReadCode looks at, both before and after unzipping.
const CodeBytes = 4 << 10

// MayHaveCode reports whether an error code can change what a response of this status
// means, so that it is worth reading the start of its body for ReadCode.
func MayHaveCode(status int) bool {
	return status == http.StatusBadRequest || status == http.StatusForbidden || status == http.StatusTooManyRequests
}

// A codeRule gives the meaning of some values of some fields.
type codeRule struct {
	at     []string                      // where to look: paths as in type fields, or canonical header names
	beside []string                      // if set, the body must also have one of these paths
	test   func(value, code string) bool // must hold for one of the codes
	codes  []string
	means  func(s *Signal, value string) // amends s, given the value that matched
}

var codeRules = []codeRule{
	// AWS. The codes are from aws-sdk-go-v2's aws/retry/standard.go, and the places from
	// its aws/protocol packages and smithy-go's transport/http/protocol.
	{
		at: []string{"X-Amzn-Errortype", "X-Amzn-Query-Error", "/__type", "/code", "/Code",
			"<Error><Code>", "<ErrorResponse><Error><Code>", "<Response><Errors><Error><Code>"},
		test: isQualified, codes: []string{"Throttling", "ThrottlingException", "ThrottledException", "RequestThrottled",
			"RequestThrottledException", "TooManyRequestsException", "ProvisionedThroughputExceededException",
			"TransactionInProgressException", "RequestLimitExceeded", "BandwidthLimitExceeded",
			"LimitExceededException", "SlowDown", "PriorRequestNotComplete", "EC2ThrottledException"},
		means: throttled,
	},

	// Google: developers.google.com/drive/api/guides/limits, and for the daily limit its
	// answer in murer/dsopz#6.
	{at: []string{"/error/errors/[]/reason"}, test: is, codes: []string{"rateLimitExceeded", "userRateLimitExceeded", "sharingRateLimitExceeded"}, means: throttled},
	{at: []string{"/error/errors/[]/reason"}, test: is, codes: []string{"dailyLimitExceeded"}, means: final},
	// Google's newer APIs: googleapis, google/rpc/error_details.proto and google/api/error_reason.proto.
	// A daily limit has the same codes as any other, and only its name tells it apart.
	{at: []string{"/error/status", "/error/details/[]/reason"}, test: is, codes: []string{"RESOURCE_EXHAUSTED", "RATE_LIMIT_EXCEEDED"}, means: throttled},
	{at: []string{"/error/details/[]/metadata/quota_limit", "/error/details/[]/violations/[]/quotaId"}, test: strings.Contains, codes: []string{"PerDay"}, means: final},
	{at: []string{"/error/details/[]/retryDelay"}, test: strings.HasSuffix, codes: []string{"s"}, means: statesDelay},

	// GitHub's secondary limits: "Rate limits for the REST API", and go-github's CheckResponse.
	{at: []string{"/documentation_url"}, test: strings.HasSuffix, codes: []string{"secondary-rate-limits", "#abuse-rate-limits"}, means: throttledForAMinute},
	{at: []string{"/message"}, test: strings.HasPrefix, codes: []string{"You have exceeded a secondary rate limit"}, means: throttledForAMinute},

	// OpenAI, when the account has no credit or has reached its cap: langchain-ai/langchainjs#1929
	// reports the first code, and other clients of the API list the rest.
	{at: []string{"/error/code", "/error/type"}, test: is, codes: []string{"insufficient_quota", "credit_balance_exhausted",
		"organization_spend_limit_exceeded", "project_spend_limit_exceeded", "organization_usage_limit_exceeded"}, means: final},

	// Anthropic's monthly spend cap: its API documentation, which shows the first of these paths.
	{at: []string{"/error/details/error_code", "/error/code", "/error/type"}, test: is, codes: []string{"enforced_spend_limit_reached"}, means: final},

	// Elasticsearch's update by query, delete by query and reindex answer with the worst
	// status of any document, and keep what they finished: its guide, "Update By Query API".
	// The other fields tell these counts from another API's timestamps.
	{at: []string{"/updated", "/deleted", "/created"}, beside: []string{"/took", "/batches", "/failures"}, test: exceeds, codes: []string{"0"}, means: partlyApplied},
}

// ReadCode amends a Signal from Parse by the error code in the response's headers or
// body. bodyStart is the body as it was received, and may be cut off anywhere.
func (s *Signal) ReadCode(status int, h http.Header, bodyStart []byte) {
	if !MayHaveCode(status) {
		return
	}
	body := bodyFields(bodyStart[:min(len(bodyStart), CodeBytes)])
	for _, rule := range codeRules {
		if rule.beside != nil && !slices.ContainsFunc(rule.beside, func(path string) bool { return body[path] != nil }) {
			continue
		}
		for _, place := range rule.at {
			for _, value := range slices.Concat(h[place], body[place]) {
				if slices.ContainsFunc(rule.codes, func(code string) bool { return rule.test(value, code) }) {
					rule.means(s, value)
				}
			}
		}
	}
	s.Throttled = s.Throttled && !s.Final
}

func throttled(s *Signal, _ string)     { s.Throttled = true }
func final(s *Signal, _ string)         { s.Final = true }
func partlyApplied(s *Signal, _ string) { s.PartlyApplied = true }

// throttledForAMinute means a throttle that lasts a minute, unless the headers give a
// delay or the reset of a spent quota.
func throttledForAMinute(s *Signal, _ string) {
	s.Throttled = true
	s.Delay = s.Wait()
	if s.Delay == Absent {
		s.Delay = time.Minute
	}
}

// statesDelay means that the value is the wait, as in "34s", unless the headers give one.
func statesDelay(s *Signal, value string) {
	if s.Delay == Absent {
		s.Delay = duration(value)
	}
}

func is(value, code string) bool      { return value == code }
func exceeds(value, code string) bool { return number(value) > number(code) }

// isQualified is like is, but the code may follow a namespace and have a suffix, as in
// "namespace#Code:URL" and "Code;Sender".
func isQualified(value, code string) bool {
	if end := strings.IndexAny(value, ":;,"); end >= 0 {
		value = value[:end]
	}
	return value[strings.IndexByte(value, '#')+1:] == code
}
