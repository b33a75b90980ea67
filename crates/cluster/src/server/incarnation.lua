-- The start of both scripts. KEYS[1] is a hash with a random token, and the end of each set's life.
-- ARGV[1] is the token to take if a new one is needed.
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

-- A restart changes the run's id, a failover that of the replication, and a flush the token. The
-- ids are read each time, because a proxy can move a connection from one server to another.
local function incarnation()
  redis.call('HSETNX', KEYS[1], 'token', ARGV[1])
  redis.call('EXPIRE', KEYS[1], 7 * 24 * 60 * 60)
  local run = string.match(redis.call('INFO', 'server'), 'run_id:(%x+)')
  local history = string.match(redis.call('INFO', 'replication'), 'master_replid:(%x+)')
  return redis.sha1hex(run .. history .. redis.call('HGET', KEYS[1], 'token'))
end

