package retry

import (
	"net/url"
	"strings"
)

// withoutURL removes the URL that net/http and net/url put in an error, since its
// user name, path or query can be a secret. The cause is kept.
func withoutURL(err error) error {
	urlErr, ok := as[*url.Error](err)
	if !ok || urlErr.Err == nil {
		return err
	}
	cause := withoutURL(urlErr.Err)
	if urlErr.Op == "parse" {
		// Such a cause quotes the piece of the URL that it could not read.
		reason, _, _ := strings.Cut(cause.Error(), `"`)
		cause = redacted{text: "retry: invalid URL: " + strings.TrimSpace(reason)}
	} else if strings.HasPrefix(cause.Error(), "failed to parse Location header") {
		cause = redacted{text: "retry: redirect to an invalid URL"}
	}
	if err == error(urlErr) { //nolint:errorlint // asks whether anything wraps it
		return cause
	}
	return redacted{strings.ReplaceAll(err.Error(), urlErr.Error(), cause.Error()), err}
}

type redacted struct {
	text string
	err  error
}

func (r redacted) Error() string { return r.text }
func (r redacted) Unwrap() error { return r.err }
func (r redacted) Timeout() bool { return isTimeout(r.err) }
