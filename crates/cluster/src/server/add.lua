-- KEYS[2] is the set. A lifetime of 0 means that it is not to be made.
local item, lifetime = ARGV[2], tonumber(ARGV[3])
local is_new = 0
if redis.call('EXISTS', KEYS[2]) == 1 then
  is_new = redis.call('SADD', KEYS[2], item)
else
  -- A set that has gone before its time was evicted or deleted, which is a loss like any other.
  if (tonumber(redis.call('HGET', KEYS[1], KEYS[2])) or 0) > now + 1000 then
    redis.call('HDEL', KEYS[1], 'token', KEYS[2])
  end
  if lifetime > 0 then
    is_new = redis.call('SADD', KEYS[2], item)
    redis.call('PEXPIRE', KEYS[2], ARGV[3])
    local all = redis.call('HGETALL', KEYS[1])
    for i = 1, #all, 2 do
      if all[i] ~= 'token' and (tonumber(all[i + 1]) or 0) <= now then
        redis.call('HDEL', KEYS[1], all[i])
      end
    end
    redis.call('HSET', KEYS[1], KEYS[2], string.format('%.0f', now + lifetime))
  end
end
return {incarnation(), is_new, redis.call('SCARD', KEYS[2])}
