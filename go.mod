module github.com/retry/retry

go 1.27.0

require golang.org/x/time v0.16.0
