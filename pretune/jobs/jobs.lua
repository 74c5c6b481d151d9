-- Every change to a target's jobs. ARGV: the target's key prefix, an action, then the action's arguments.
-- The keys are described in docs/formats.md.

local prefix = ARGV[1]
local queued, held, failed, workers = prefix .. 'queued', prefix .. 'held', prefix .. 'failed', prefix .. 'workers'
local unready, counts, pytorch = prefix .. 'unready', prefix .. 'counts', prefix .. 'pytorch'
local now = tonumber(redis.call('TIME')[1])
local today = prefix .. 'spent:' .. math.floor(now / 86400)
local MAX_ATTEMPTS = 3
local SETBACK_S = 300
local CLASS = 1e13 -- a place in line is priority * CLASS + a serial number; Lua prints 14 digits exactly

local function job(key) return prefix .. 'job:' .. key end

local function count(name, amount) redis.call('HINCRBYFLOAT', counts, name, amount) end

-- A full Redis refuses a script only if its first write could take memory. Workers must go on, to empty it.
local function despite_full_memory() redis.call('HDEL', held, '') end

local function line_up(key, place)
  redis.call('HSET', job(key), 'state', 'queued', 'place', place)
  redis.call('ZADD', queued, place, key)
end

local function last_place(priority) return priority * CLASS + redis.call('HINCRBY', counts, 'serial', 1) end

local function back_in_line(key) line_up(key, redis.call('HGET', job(key), 'place') or 0) end

local function charge(ledger, seconds)
  redis.call('INCRBYFLOAT', ledger, seconds)
  redis.call('EXPIRE', ledger, 2 * 86400)
end

-- Replace the estimate that a budgeted job was charged by the time that it took.
local function settle(key, seconds)
  local ledger, estimate = unpack(redis.call('HMGET', job(key), 'ledger', 'estimate'))
  if not ledger then return end
  charge(today, seconds - (ledger == today and estimate or 0))
  redis.call('HDEL', job(key), 'ledger', 'estimate')
end

-- A family has one job, which lists the ranges asked of it with ';' between them. A worker tunes one at a time.
local function ranges(key) return redis.call('HGET', job(key), 'sizes') or '' end

local function lists(key, sizes) return string.find(';' .. ranges(key) .. ';', ';' .. sizes .. ';', 1, true) end

local function set_ranges(key, list)
  redis.call('HSET', job(key), 'sizes', list)
  redis.call('HDEL', job(key), 'passed')
end

local function fail(key, reason, detail)
  -- A range that fails goes behind the job's others, until each has had its turn.
  local first, rest = string.match(ranges(key), '^(.-);(.*)$')
  if first and redis.call('HINCRBY', job(key), 'passed', 1) <= select(2, string.gsub(ranges(key), ';', '')) then
    redis.call('HSET', job(key), 'sizes', rest .. ';' .. first)
    redis.call('HDEL', job(key), 'attempts')
    return back_in_line(key)
  end
  redis.call('HSET', job(key), 'state', 'failed', 'reason', reason, 'detail', detail)
  redis.call('ZADD', failed, now, key)
  count('failed:' .. reason, 1)
  count('failures:' .. reason, 1)
end

local function clear_failure(key)
  if redis.call('ZREM', failed, key) == 0 then return end
  count('failed:' .. (redis.call('HGET', job(key), 'reason') or 'damaged'), -1)
  redis.call('HDEL', job(key), 'attempts', 'reason', 'detail', 'barred', 'setback', 'passed')
end

-- The worker lets go of its job. Returns the job's key, if it had one (and only `expected`, if that is given).
local function let_go(worker, expected)
  local key = redis.call('HGET', held, worker)
  if not key or (expected and key ~= expected) then return nil end
  redis.call('HDEL', held, worker)
  return key
end

local function spend_attempt(key, reason, detail)
  if redis.call('HINCRBY', job(key), 'attempts', 1) < MAX_ATTEMPTS then return back_in_line(key) end
  fail(key, reason, 'gave up after ' .. MAX_ATTEMPTS .. ' tries: ' .. detail)
end

local function remove_worker(worker, alive)
  redis.call('ZREM', workers, worker)
  redis.call('SREM', unready, worker)
  -- The last worker's PyTorch stays known, under no name, for a pool that has scaled to zero.
  local version = redis.call('HGET', pytorch, worker)
  redis.call('HDEL', pytorch, worker)
  if version and redis.call('EXISTS', pytorch) == 0 then redis.call('HSET', pytorch, '', version) end
  local key = let_go(worker)
  if key and alive then
    back_in_line(key)
  elseif key then
    spend_attempt(key, 'lost', 'worker ' .. worker .. ' died or fell silent while running it')
  end
end

local actions = {}

-- Then a key, a spec and a span's sizes or '' for each job. Returns a word for each.
function actions.enqueue(effort, priority, retry_failed, keep_spec, daily, estimate, ...)
  local jobs, outcomes = { ... }, {}
  effort, priority, daily = tonumber(effort), tonumber(priority), tonumber(daily)
  for i = 1, #jobs, 3 do
    local key, spec, sizes, outcome = jobs[i], jobs[i + 1], jobs[i + 2], 'queued'
    local state, old_effort, place = unpack(redis.call('HMGET', job(key), 'state', 'effort', 'place'))
    if state == 'failed' and retry_failed == '0' and lists(key, sizes) then
      outcome = 'failed'
    elseif state == 'queued' or state == 'running' then
      outcome = 'waiting'
      if not lists(key, sizes) then set_ranges(key, ranges(key) .. ';' .. sizes) end
      if effort > (tonumber(old_effort) or -1) then
        redis.call('HSET', job(key), 'effort', effort)
        if keep_spec == '0' then redis.call('HSET', job(key), 'spec', spec) end
      end
      if state == 'queued' then
        place = tonumber(place) or 0
        line_up(key, place >= (priority + 1) * CLASS and last_place(priority) or place)
      end
    elseif daily and tonumber(redis.call('GET', today) or 0) + estimate > daily then
      outcome = 'over_budget'
    else
      redis.call('HSET', job(key), 'effort', effort, 'spec', spec)
      if sizes ~= '' then set_ranges(key, sizes) end
      clear_failure(key)
      line_up(key, last_place(priority))
      if daily then
        redis.call('HSET', job(key), 'ledger', today, 'estimate', estimate)
        charge(today, estimate)
      end
    end
    outcomes[#outcomes + 1] = outcome
  end
  return outcomes
end

function actions.retry(priority, ...)
  local retried = 0
  for _, key in ipairs({ ... }) do
    if redis.call('ZSCORE', failed, key) then
      line_up(key, last_place(priority))
      clear_failure(key)
      retried = retried + 1
    end
  end
  return retried
end

function actions.cancel(...)
  local cancelled = 0
  for _, key in ipairs({ ... }) do
    if redis.call('ZREM', queued, key) == 1 or redis.call('ZSCORE', failed, key) then
      clear_failure(key)
      settle(key, 0)
      redis.call('DEL', job(key))
      cancelled = cancelled + 1
    end
  end
  return cancelled
end

-- Asked again after a lost reply, it gives the same job.
function actions.claim(worker, lease)
  despite_full_memory()
  local key = redis.call('HGET', held, worker) or redis.call('ZPOPMIN', queued)[1]
  if not key then return nil end
  redis.call('HSET', held, worker, key)
  redis.call('HSET', job(key), 'state', 'running')
  redis.call('ZADD', workers, now + lease, worker)
  return { key, redis.call('ZCARD', queued), unpack(redis.call('HMGET', job(key), 'spec', 'effort', 'barred', 'sizes')) }
end

function actions.bar(worker, key, barred)
  despite_full_memory()
  if redis.call('HGET', held, worker) == key then redis.call('HSET', job(key), 'barred', barred) end
end

-- Then pairs of a counter and what to add to it.
function actions.finish(worker, key, effort, sizes, seconds, ...)
  despite_full_memory()
  -- A worker that was given up for dead has still published its result, so a job that nobody else runs is done.
  local state = redis.call('HGET', job(key), 'state')
  if not let_go(worker, key) and (not state or state == 'running') then return end
  redis.call('ZREM', queued, key)
  clear_failure(key)
  settle(key, seconds)
  local amounts = { ... }
  for i = 1, #amounts, 2 do count(amounts[i], amounts[i + 1]) end
  if (tonumber(redis.call('HGET', job(key), 'effort')) or 0) > tonumber(effort) then return back_in_line(key) end
  local first, rest = string.match(ranges(key), '^([^;]*);?(.*)$')
  if first == sizes and rest == '' then return redis.call('DEL', job(key)) end
  if first == sizes then set_ranges(key, rest) end
  back_in_line(key)
end

function actions.fail(worker, key, reason, detail, seconds, final)
  despite_full_memory()
  if not let_go(worker, key) then return end
  settle(key, seconds)
  if final == '1' then fail(key, reason, detail) else spend_attempt(key, reason, detail) end
end

-- A job that ran outside the queue has failed or, with no reason, succeeded. One that is in the queue stays as it is.
function actions.note_outcome(key, spec, sizes, effort, reason, detail)
  local state = redis.call('HGET', job(key), 'state')
  if state and (state ~= 'failed' or not lists(key, sizes)) then return end
  actions.cancel(key)
  if not reason then return end
  redis.call('HSET', job(key), 'effort', effort, 'spec', spec, 'sizes', sizes)
  fail(key, reason, detail)
end

-- To the back, since the job may itself be what makes a GPU throttle or fail, and must not block the others.
function actions.release(worker, key, why)
  despite_full_memory()
  if not let_go(worker, key) then return end
  redis.call('HSET', job(key), 'setback', why)
  redis.call('SET', prefix .. 'setback', key, 'EX', SETBACK_S)
  line_up(key, last_place(math.floor((redis.call('HGET', job(key), 'place') or 0) / CLASS)))
end

-- Takes back the jobs of workers whose leases ran out.
function actions.reap()
  for _, worker in ipairs(redis.call('ZRANGEBYSCORE', workers, '-inf', '(' .. now)) do remove_worker(worker, false) end
end

function actions.beat(worker, lease, ready, version)
  redis.call('HDEL', pytorch, '') -- as a first write, this lets the others through on a full Redis
  redis.call('HSET', pytorch, worker, version)
  redis.call('ZADD', workers, now + lease, worker)
  redis.call(ready == '1' and 'SREM' or 'SADD', unready, worker)
  actions.reap()
  return redis.call('ZCARD', queued)
end

function actions.leave(worker, alive) remove_worker(worker, alive == '1') end

-- The arguments are further keys to remove.
function actions.drop_if_unused(...)
  if redis.call('EXISTS', workers, queued, held, failed) > 0 then return end
  local yesterday = prefix .. 'spent:' .. math.floor(now / 86400) - 1
  redis.call('DEL', unready, counts, pytorch, prefix .. 'setback', today, yesterday, ...)
end

return actions[ARGV[2]](unpack(ARGV, 3))
