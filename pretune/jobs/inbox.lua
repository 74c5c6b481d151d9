-- Reading the inbox. ARGV: its key, an action, then the action's arguments. The keys are described in docs/formats.md.
-- A message leaves only once it has been dealt with, so a reader that dies loses none.

local inbox = ARGV[1]
local turn, state, refused, parked = inbox .. ':turn', inbox .. ':state', inbox .. ':refused', inbox .. ':parked'
local TURN_S = 10
local BATCH = 200
local REFUSALS_KEPT = 100
local KEPT_S = 7 * 86400

local function unpark(pools)
  for _, pool in ipairs(redis.call('SMEMBERS', parked)) do
    local list = parked .. ':' .. pool
    if redis.call('HEXISTS', pools, pool) == 1 then
      for _ = 1, math.min(redis.call('LLEN', list), BATCH) do redis.call('LMOVE', list, inbox, 'LEFT', 'RIGHT') end
    end
    if redis.call('EXISTS', list) == 0 then redis.call('SREM', parked, pool) end
  end
end

local actions = {}

-- The first messages. An oversized one is given by its length, and ends the batch.
function actions.peek(most_bytes)
  local messages = {}
  for index = 0, BATCH - 1 do
    local message = redis.call('LINDEX', inbox, index)
    if not message then break end
    messages[index + 1] = #message <= tonumber(most_bytes) and message or #message
    if #message > tonumber(most_bytes) then break end
  end
  return messages
end

-- The same, for one reader at a time.
function actions.open(reader, most_bytes, pools)
  unpark(pools)
  if redis.call('EXISTS', inbox) == 0 or not redis.call('SET', turn, reader, 'NX', 'EX', TURN_S) then return {} end
  redis.call('HSET', state, 'reader', reader)
  return actions.peek(most_bytes)
end

-- Then for each message that was read, a word and its detail. If another reader has come since, they are its to remove.
function actions.close(reader, ...)
  if redis.call('HGET', state, 'reader') ~= reader then return end
  redis.call('DEL', turn) -- as a first write, this lets the others through on a full Redis
  local verdicts = { ... }
  for i = 1, #verdicts, 2 do
    local word, detail = verdicts[i], verdicts[i + 1]
    if word == 'parked' then
      redis.call('LMOVE', inbox, parked .. ':' .. detail, 'LEFT', 'RIGHT')
      redis.call('EXPIRE', parked .. ':' .. detail, KEPT_S)
      redis.call('SADD', parked, detail)
    else
      redis.call('LTRIM', inbox, 1, -1)
    end
    if word == 'refused' then
      redis.call('LPUSH', refused, detail)
      redis.call('LTRIM', refused, 0, REFUSALS_KEPT - 1)
      redis.call('EXPIRE', refused, KEPT_S)
      redis.call('HINCRBY', state, 'refused', 1)
    end
  end
  redis.call('HINCRBY', state, 'taken', #verdicts / 2)
  redis.call('HDEL', state, 'reader')
end

return actions[ARGV[2]](unpack(ARGV, 3))
