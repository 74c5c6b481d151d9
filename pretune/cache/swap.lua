-- Change one problem's record and bans, if both are still as the caller read them. Returns 1 if they were.
local plans, attached = {KEYS[1], KEYS[2]}, {KEYS[3], KEYS[4]} -- by shelf
local bans, uses, later_targets, misses = unpack(KEYS, 5, 8)
local key, old_record, old_bans, record, new_bans, shelf, miss, prefix, target = unpack(ARGV, 1, 9)
shelf = tonumber(shelf)
-- The other arguments are pairs: the digest of an attachment that the record names, and its bytes or ''.
-- A record is given as '=' and its bytes, or as '' for none, since a damaged one may be empty.

local stored = redis.call('HGET', plans[2], key) or redis.call('HGET', plans[1], key)
if (stored and '=' .. stored or '') ~= old_record or (redis.call('HGET', bans, key) or '') ~= old_bans then
  return 0
end

-- A full Redis refuses only a script's first write, so the change is made wholly or not at all.
if new_bans ~= old_bans then redis.call('HSET', bans, key, new_bans) end
if record == '' then
  redis.call('HDEL', plans[shelf], key)
else
  redis.call('HSET', plans[shelf], key, string.sub(record, 2))
  if shelf == 2 then redis.call('HSET', later_targets, target, '') end
end
redis.call('HDEL', plans[3 - shelf], key)

-- What a record holds is noted apart from it, so that a damaged record's attachments are freed as well.
local digests = {}
for i = 10, #ARGV, 2 do
  digests[#digests + 1] = ARGV[i]
  redis.call('HINCRBY', uses, ARGV[i], 1)
  if ARGV[i + 1] ~= '' then redis.call('SET', prefix .. ARGV[i], ARGV[i + 1]) end
end
for _, holders in ipairs(attached) do
  for digest in string.gmatch(redis.call('HGET', holders, key) or '', '%S+') do
    if redis.call('HINCRBY', uses, digest, -1) <= 0 then
      redis.call('HDEL', uses, digest)
      redis.call('DEL', prefix .. digest)
    end
  end
  redis.call('HDEL', holders, key)
end
if #digests > 0 then redis.call('HSET', attached[shelf], key, table.concat(digests, ' ')) end

if miss ~= '' then redis.call('ZREM', misses, miss) end
return 1
