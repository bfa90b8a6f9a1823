package neterr

import (
	"net/url"
	"strings"
)

// WithoutURL removes the URLs that net/http and net/url put in an error, since a
// user name, path or query can be a secret. The cause is kept.
func WithoutURL(err error) error {
	if urlErr, ok := err.(*url.Error); ok && urlErr.Err != nil { //nolint:errorlint // those deeper are found below
		switch text := urlErr.Err.Error(); {
		case urlErr.Op == "parse": // its cause quotes the piece that it could not read
			reason, _, _ := strings.Cut(text, `"`)
			return redacted{text: "retry: invalid URL: " + strings.TrimSpace(reason)}
		case strings.HasPrefix(text, "failed to parse Location header"):
			return redacted{text: "retry: redirect to an invalid URL"}
		}
		return WithoutURL(urlErr.Err)
	}
	if !has[*url.Error](err) {
		return err
	}
	text := err.Error()
	anyLink(err, func(link error) bool {
		if urlErr, ok := link.(*url.Error); ok && urlErr.Err != nil { //nolint:errorlint // one link
			text = strings.ReplaceAll(text, urlErr.Error(), WithoutURL(urlErr).Error())
		}
		return false
	})
	return redacted{text, err}
}

// A redacted is an error whose text was replaced.
type redacted struct {
	text string
	err  error
}

func (r redacted) Error() string { return r.text }
func (r redacted) Unwrap() error { return r.err }
func (r redacted) Timeout() bool { return Timeout(r.err) }
