-- Change one problem's record and bans, if both are still as the caller read them. Returns 1 if they were.
local plans, attached, bans, misses, uses = unpack(KEYS)
local key, old_record, old_bans, record, new_bans, miss, prefix = unpack(ARGV, 1, 7)
-- The other arguments are pairs: the digest of an attachment that the record names, and its bytes or ''.
-- A record is given as '=' and its bytes, or as '' for none, since a damaged one may be empty.

local stored = redis.call('HGET', plans, key)
if (stored and '=' .. stored or '') ~= old_record or (redis.call('HGET', bans, key) or '') ~= old_bans then
  return 0
end

-- A full Redis refuses only a script's first write, so the change is made wholly or not at all.
if new_bans ~= old_bans then redis.call('HSET', bans, key, new_bans) end
if record == '' then redis.call('HDEL', plans, key) else redis.call('HSET', plans, key, string.sub(record, 2)) end

-- What a record holds is noted apart from it, so that a damaged record's attachments are freed as well.
local digests = {}
for i = 8, #ARGV, 2 do
  digests[#digests + 1] = ARGV[i]
  redis.call('HINCRBY', uses, ARGV[i], 1)
  if ARGV[i + 1] ~= '' then redis.call('SET', prefix .. ARGV[i], ARGV[i + 1]) end
end
for digest in string.gmatch(redis.call('HGET', attached, key) or '', '%S+') do
  if redis.call('HINCRBY', uses, digest, -1) <= 0 then
    redis.call('HDEL', uses, digest)
    redis.call('DEL', prefix .. digest)
  end
end
redis.call('HDEL', attached, key)
if #digests > 0 then redis.call('HSET', attached, key, table.concat(digests, ' ')) end

if miss ~= '' then redis.call('ZREM', misses, miss) end
return 1
