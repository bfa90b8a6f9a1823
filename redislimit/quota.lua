-- A count of the requests admitted in a sliding window, or since midnight. Those
-- within a thousandth of the window form a batch and expire together, which bounds
-- the memory whatever the limit. Times are in microseconds.
--
-- KEYS[1] is a hash:
--   used         the sum of the batches' counts
--   first, last  the numbers of the oldest and the newest batch
--   <number>     a batch, as "<opened> <expires> <count>"
-- KEYS[2] is a sorted set of recent receipts, scored by when each was charged. A
-- refunded one is there with a leading "-" too. It makes every call safe to repeat.
--
-- probe, which fails unless the server takes writes
-- check <limit>
-- charge <limit> <keep receipts> <receipt> <window> [<an instant> <each midnight after it>...]
-- refund <limit> <keep receipts> <receipt>...
--
-- The reply is {0}, or {how long until there is room}.
local key, receipts = KEYS[1], KEYS[2]
local op, limit, keep = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]
local state = redis.call('HMGET', key, 'used', 'first', 'last')
local used, first, last = tonumber(state[1]) or 0, tonumber(state[2]) or 1, tonumber(state[3]) or 0

-- whole writes every digit, where tostring keeps 14.
local function whole(n)
  return string.format('%.0f', n)
end

local function expire(name, after)
  redis.call('PEXPIRE', name, whole(math.ceil(after / 1000) + 1))
end

local function load(n)
  local opened, expires, count = string.match(redis.call('HGET', key, whole(n)), '(%d+) (%d+) (%d+)')
  return {opened = tonumber(opened), expires = tonumber(expires), count = tonumber(count)}
end

local function add(n, batch, count)
  used = used + count
  local text = string.format('%.0f %.0f %.0f', batch.opened, batch.expires, batch.count + count)
  redis.call('HSET', key, 'used', whole(used), 'first', whole(first), 'last', whole(last), whole(n), text)
end

-- remember returns whether the receipt is new.
local function remember(receipt)
  local new = redis.call('ZADD', receipts, 'NX', whole(now), receipt) == 1
  redis.call('ZREMRANGEBYSCORE', receipts, '-inf', whole(now - keep))
  expire(receipts, keep)
  return new
end

local function refund(receipt)
  local charged = tonumber(redis.call('ZSCORE', receipts, receipt))
  if not charged then
    remember(receipt) -- the charge may still be on its way, and will now be ignored
  end
  if remember('-' .. receipt) and charged then
    for n = last, first, -1 do
      local batch = load(n)
      if batch.opened <= charged then
        return batch.count > 0 and add(n, batch, -1)
      end
    end
  end
end

local function midnight()
  for i = 7, #ARGV do
    if tonumber(ARGV[i - 1]) <= now and now < tonumber(ARGV[i]) then
      return tonumber(ARGV[i])
    end
  end
end

if op == 'probe' then
  redis.call('HSET', key, 'probe', 1)
  redis.call('HDEL', key, 'probe')
  return {0}
end
if op == 'refund' then
  for i = 4, #ARGV do
    refund(ARGV[i])
  end
  return {0}
end
if op == 'charge' and redis.call('ZSCORE', receipts, ARGV[4]) then
  return {0}
end

while first <= last do
  local batch = load(first)
  if batch.expires > now and batch.count > 0 then
    break
  end
  redis.call('HDEL', key, whole(first))
  used, first = used - batch.count, first + 1
  redis.call('HSET', key, 'used', whole(used), 'first', whole(first))
end
if used >= limit then
  local wait = 0
  repeat -- more than once only if the limit has been lowered
    local batch = load(first)
    used, first, wait = used - batch.count, first + 1, math.max(wait, batch.expires - now)
  until used < limit
  return {wait}
end
if op == 'check' then
  return {0}
end

local window, daily = tonumber(ARGV[5]), ARGV[6]
local batch = first <= last and load(last)
if not batch or not daily and now - batch.opened > window / 1000 then
  last, batch = last + 1, {opened = now, expires = daily and midnight(), count = 0}
end
if not daily then
  batch.expires = math.max(batch.expires or 0, now + window) -- a failover can set the clock back
elseif not batch.expires then
  return redis.error_reply('ERR the clocks of Redis and this process are a day or more apart')
end
add(last, batch, 1)
expire(key, batch.expires - now)
remember(ARGV[4])
return {0}
