-- A token bucket that goes into debt for reservations. Times are in microseconds.
--
-- KEYS[1] is a hash, in which a missing field means a full bucket or no hold:
--   tokens, at  the bucket's level, and the instant at which it had it
--   held        the end of the hold
--   release     when the next request that waits for the hold should come back
--
-- probe                                       fails unless the server takes writes
-- hold <duration>                             begins or extends the hold
-- take <per second> <burst> <left> <patience> replies {verdict, wait, rest of the hold}
--
-- The wait for a turn is negative if tokens are left: minus the time it took to earn them.
-- A take that go-redis sends twice wastes a turn; it cannot admit an extra request.
local RESERVED, TOO_LATE, HELD = 0, 1, 2
local LONGEST = 100 * 365 * 86400e6
-- The most by which held requests are spread out after a hold. Those that give up
-- keep their places, so this is also the most that they can delay the others.
local SPREAD = 2e6

local key, op = KEYS[1], ARGV[1]
local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]
local state = redis.call('HMGET', key, 'tokens', 'at', 'held', 'release')
local hold = math.max((state[3] or 0) - now, 0)

-- save writes fields, and keeps the key for at least this long.
local function save(keep, ...)
  redis.call('HSET', key, ...)
  local ms = math.ceil(math.min(keep, LONGEST) / 1000) + 1
  if redis.call('PTTL', key) < ms then
    redis.call('PEXPIRE', key, string.format('%.0f', ms))
  end
end

if op == 'probe' then
  redis.call('HSET', key, 'probe', 1)
  redis.call('HDEL', key, 'probe')
  return {}
end
if op == 'hold' then
  hold = math.max(hold, tonumber(ARGV[2]))
  save(hold, 'held', string.format('%.0f', now + hold))
  return {}
end
local rate, burst, left, patience = ARGV[2] / 1e6, tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])

-- A held request takes no token, which leaves the bucket to those that cannot wait.
-- It is told when to ask again, so that the held come back in order and at the rate.
if hold > 0 and hold <= patience then
  local wait = math.min(math.max(hold, (state[4] or 0) - now), hold + SPREAD, patience)
  save(hold, 'release', string.format('%.0f', now + math.min(wait + 1 / rate, LONGEST)))
  return {HELD, wait, hold}
end

local elapsed = math.max(now - (state[2] or now), 0) -- a failover can set the clock back
local tokens = math.min((state[1] or burst) + elapsed * rate, burst) - 1
local wait = tokens == 0 and 0 or math.max(math.min(math.ceil(-tokens / rate), LONGEST), -LONGEST)
if math.max(wait, 0) > left then
  return {TOO_LATE, wait, hold}
end
save((burst - tokens) / rate, 'tokens', tokens, 'at', string.format('%.0f', now))
return {RESERVED, wait, hold}
