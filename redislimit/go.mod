module github.com/retry/retry/redislimit

go 1.27.0

require (
	github.com/redis/go-redis/v9 v9.24.1
	github.com/retry/retry v0.0.0-20270104165221-e9c875c237da
	golang.org/x/time v0.16.0
)

require (
	github.com/cespare/xxhash/v2 v2.3.0 // indirect
	go.uber.org/atomic v1.12.0 // indirect
	golang.org/x/sys v0.50.0 // indirect
)

replace github.com/retry/retry => ../
