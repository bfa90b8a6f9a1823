// Package bench measures retry beside its peers, and tries it with real software.
// It holds only tests, in a module of its own so that no user depends on them.
//
// From this directory:
//
//	go test -v -run 'Nginx|HAProxy|GitHub'                # real software, with figures
//	go test -v -run Middleware                            # Go rate limiters, beside a client told the limit
//	go test -report -run ReportProxies -timeout 0         # nginx and HAProxy, likewise
//	go test -report -run ReportRecipes                    # vendors' SDKs, alone and with our recipes
//	go test -report -run ReportServices                   # MaxWait and HedgeAfter, beside breakers and hedges
//	go test -report -run ReportOverhead -benchtime 200ms  # cost of a call, beside the peers
//	go test -report -run ReportLoopback                   # throughput beside a bare client
//	go test -run '^$' -bench 'Get|Post|FetchAll'          # other calls, serial and parallel
//	go test -report -run ReportScenarios -timeout 0       # simulated APIs, beside the peers; takes -only
//	go test -report -run ReportFamilies -timeout 0        # the same at random; takes -seed, -draws and -kind
//	go test -report -run ReportPlot                       # writes docs/pacing.svg
//
// A test that needs a server skips if it is not installed, or fails if
// RETRY_REQUIRE_SERVERS is 1.
package bench
