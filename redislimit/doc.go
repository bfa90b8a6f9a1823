// Package redislimit shares a rate limit or a quota between processes, through Redis
// or Valkey, single node or cluster. [Limiter] and [Quota] are each a
// [retry.RateLimiter], and keep the promises of [retry.MultiLimiter].
//
// Processes share a limit by giving it the same key, which is any text of up to
// 64 KiB. Time comes from Redis, so their own clocks need not agree.
//
// Constructors do not contact Redis and never fail: if an argument is invalid,
// every Wait returns an error that says which. Nothing needs closing.
package redislimit
