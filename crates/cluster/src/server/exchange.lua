-- KEYS[2] is a hash of the members' records, each after 16 digits that say when it lapses.
local member, record, lifetime, most = ARGV[2], ARGV[3], tonumber(ARGV[4]), tonumber(ARGV[5])
local records = {record}
local all = redis.call('HGETALL', KEYS[2])
for i = 1, #all, 2 do
  if (tonumber(string.sub(all[i + 1], 1, 16)) or 0) <= now then
    redis.call('HDEL', KEYS[2], all[i])
  elseif all[i] ~= member then
    records[#records + 1] = string.sub(all[i + 1], 17)
  end
end
if #records > most then
  return redis.error_reply('FULL of members')
end
redis.call('HSET', KEYS[2], member, string.format('%016.0f', now + lifetime) .. record)
if redis.call('PTTL', KEYS[2]) < lifetime then
  redis.call('PEXPIRE', KEYS[2], ARGV[4])
end
return {incarnation(), records}
