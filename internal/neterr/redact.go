package neterr

import (
	"errors"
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
			return errors.New("retry: invalid URL: " + strings.TrimSpace(reason))
		case strings.HasPrefix(text, "failed to parse Location header"):
			return errors.New("retry: redirect to an invalid URL")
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
	return Reword(err, text)
}

// Reword returns an error that wraps err, but has text as its whole message.
func Reword(err error, text string) error { return &reworded{text, err} }

type reworded struct {
	text string
	err  error
}

func (r *reworded) Error() string { return r.text }
func (r *reworded) Unwrap() error { return r.err }
func (r *reworded) Timeout() bool { return Timeout(r.err) }
