package bench

import (
	"cmp"
	"context"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	health "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/retry/retry"
)

// The recipe of docs/sdk.md for grpc-go.

func retryUnary(policy retry.Policy, idempotent func(method string) bool) grpc.UnaryClientInterceptor {
	policy.Pacer = cmp.Or(policy.Pacer, new(retry.Pacer))
	return func(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		var last error
		err := retry.Do(retry.WithKey(ctx, method), policy, func() error {
			last = invoke(ctx, method, req, reply, conn, opts...)
			return markStatus(last, idempotent(method))
		})
		switch {
		case err != nil && ctx.Err() != nil:
			return status.FromContextError(ctx.Err()).Err()
		case err != nil && last == nil: // MaxWait refused it, unsent
			return status.Error(codes.Unavailable, err.Error())
		}
		return last
	}
}

func markStatus(err error, idempotent bool) error {
	s := status.Convert(err)
	switch {
	// grpc-go uses this code for a message that is too large, too.
	case s.Code() == codes.ResourceExhausted && !strings.Contains(s.Message(), "larger than max"):
		err = retry.Throttled(err)
	case s.Code() == codes.Unavailable && idempotent:
		err = retry.Retryable(err)
	default:
		return err
	}
	for _, detail := range s.Details() {
		if info, ok := detail.(*errdetails.RetryInfo); ok {
			err = retry.After(info.GetRetryDelay().AsDuration(), err)
		}
	}
	return err
}

// A grpcAPI is gRPC's health service, standing in for any other.
type grpcAPI struct {
	health.UnimplementedHealthServer
	answer   func(request int64) error // from 1
	requests atomic.Int64
	client   health.HealthClient
}

func (g *grpcAPI) Check(context.Context, *health.HealthCheckRequest) (*health.HealthCheckResponse, error) {
	return &health.HealthCheckResponse{Status: health.HealthCheckResponse_SERVING}, g.answer(g.requests.Add(1))
}

func (g *grpcAPI) call(ctx context.Context, opts ...grpc.CallOption) error {
	_, err := g.client.Check(ctx, &health.HealthCheckRequest{}, opts...)
	return err
}

// startGRPC serves answer on loopback, to a client with the recipe's interceptor.
func startGRPC(t *testing.T, policy retry.Policy, idempotent bool, answer func(request int64) error) *grpcAPI {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	api, server := &grpcAPI{answer: answer}, grpc.NewServer()
	health.RegisterHealthServer(server, api)
	go func() { _ = server.Serve(listener) }() // it ends with Stop
	t.Cleanup(server.Stop)

	conn, err := grpc.NewClient("passthrough:///"+listener.Addr().String(), grpc.WithNoProxy(),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithUnaryInterceptor(retryUnary(policy, func(string) bool { return idempotent })))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	api.client = health.NewHealthClient(conn)
	return api
}

func exhaustedFor(t *testing.T, delay time.Duration) error {
	s, err := status.New(codes.ResourceExhausted, "slow down").WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(delay)})
	if err != nil {
		t.Fatal(err)
	}
	return s.Err()
}

func TestGRPCRetriesByCode(t *testing.T) {
	for _, c := range []struct {
		failure    error
		idempotent bool
		requests   int64
	}{
		{status.Error(codes.Unavailable, "down"), true, 3},
		{status.Error(codes.Unavailable, "down"), false, 1},
		{status.Error(codes.ResourceExhausted, "slow down"), false, 3},
		{status.Error(codes.InvalidArgument, "no"), true, 1},
		{exhaustedFor(t, time.Hour), true, 1}, // past MaxRetryAfter
		{nil, true, 1},
	} {
		api := startGRPC(t, retry.Policy{Base: time.Millisecond, MaxAttempts: 3}, c.idempotent, func(int64) error { return c.failure })
		got, want := status.Convert(api.call(t.Context())), status.Convert(c.failure)
		if got.String() != want.String() || len(got.Details()) != len(want.Details()) || api.requests.Load() != c.requests {
			t.Errorf("%+v: got %v after %d requests", c, got, api.requests.Load())
		}
	}
}

func TestGRPCDoesNotRepeatACallWhoseReplyWasTooLarge(t *testing.T) {
	api := startGRPC(t, retry.Policy{MaxAttempts: 2}, false, func(int64) error { return nil })
	if err := api.call(t.Context(), grpc.MaxCallRecvMsgSize(1)); status.Code(err) != codes.ResourceExhausted || api.requests.Load() != 1 {
		t.Errorf("got %v after %d requests", err, api.requests.Load())
	}
}

func TestGRPCObeysRetryInfo(t *testing.T) {
	const delay = 300 * time.Millisecond
	refusal, start := exhaustedFor(t, delay), time.Now()
	api := startGRPC(t, retry.Policy{Base: time.Millisecond}, false, func(request int64) error {
		if request == 1 {
			return refusal
		}
		return nil
	})
	if err := api.call(t.Context()); err != nil || time.Since(start) < delay {
		t.Errorf("got %v after %v, want success no sooner than %v", err, time.Since(start), delay)
	}
}

func TestGRPCKeepsItsCodesWhenTheContextEnds(t *testing.T) {
	refusal := exhaustedFor(t, time.Minute)
	refuse := func(int64) error { return refusal }

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	api := startGRPC(t, retry.Policy{OnRetry: func(context.Context, retry.Event) { cancel() }}, true, refuse)
	for _, when := range []string{"in a backoff", "before the call"} {
		if err := api.call(ctx); status.Code(err) != codes.Canceled {
			t.Errorf("cancelled %s: got %v", when, err)
		}
	}

	ctx, cancel = context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	api = startGRPC(t, retry.Policy{}, true, func(int64) error { <-t.Context().Done(); return nil })
	if err := api.call(ctx); status.Code(err) != codes.DeadlineExceeded {
		t.Errorf("past the deadline: got %v", err)
	}

	// A wait that would pass the deadline is not begun, and the server's answer stands.
	ctx, cancel = context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	if err := startGRPC(t, retry.Policy{}, true, refuse).call(ctx); status.Code(err) != codes.ResourceExhausted {
		t.Errorf("with no time to retry: got %v", err)
	}
}

func TestGRPCShedsCallsAsUnavailable(t *testing.T) {
	refusal := exhaustedFor(t, time.Hour)
	api := startGRPC(t, retry.Policy{MaxWait: time.Millisecond}, true, func(int64) error { return refusal })
	const calls = 100
	shed := int64(0)
	for range calls {
		if status.Code(api.call(t.Context())) == codes.Unavailable {
			shed++
		}
	}
	if shed == 0 || shed+api.requests.Load() != calls {
		t.Errorf("of %d calls, %d were shed and %d sent", calls, shed, api.requests.Load())
	}
}

func TestGRPCLosesNothingToALimit(t *testing.T) {
	t.Parallel()
	admit := bucketLimit(100)
	api := startGRPC(t, retry.Policy{}, false, func(int64) error {
		if admit().wait > 0 {
			return status.Error(codes.ResourceExhausted, "slow down")
		}
		return nil
	})
	const jobs = 300
	completeAll(t, jobs, 16, func(int) error { return api.call(t.Context()) })
	t.Logf("%d calls took %d requests", jobs, api.requests.Load())
}
