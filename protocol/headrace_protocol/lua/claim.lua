-- Leases requests from the head of the backlog, as many as the replica can start soon.
-- If the reply is lost, the leases run out and the requests return to the backlog.
-- Takes   replica, role, fingerprint, max_seq_len, lease_ms, cache_wait_ms, pause_cost
--         load, crowd: how many requests it holds, and the most that its suspects allow
--         page_size, page_limits: for each group of layers; overcommits: it reserves no output
--         max_slots, max_pages: of the whole replica
--         the room: slots, pages, prompt_tokens
--         displacing: a priority, if the room is only for that, at the cost of lower ones; or -1
--         optionally what admit.lua takes, to do its work first
-- Returns [requests left, [[id, now, ms since arrival, crowd or 0, log length, whether to hand it
--          over, packed offer or '', record], ...], the priority of the first for which there was
--          no room, or -1; ms until a retry, or 0; [[body, packed offer] of each booking, ...];
--          admit.lua's reply, if it was given entries]

-- A new request is left this long for a replica with a lighter load, or a cheaper request to pause.
local PATIENCE_MS, MAX_CLAIMS = 100, 64

local now, claimed = now_ms(), {}
local load, crowd = args.load, args.crowd
-- The prefixes of a pool's only replica matter too, since they let requests pass the other pool by.
local minds_prefixes = args.cache_wait_ms > 0 and redis.call('ZCARD', replicas) > 1
local slots, pages, prompt_tokens = args.slots, args.pages, args.prompt_tokens

-- A pool that is empty leaves its work to the other.
local hands_over = args.role == 'context' and pool_size(MAIN) > 0
local serves = {[MAIN] = not hands_over, [CONTEXT] = args.role ~= 'generation' or pool_size(CONTEXT) == 0}

-- The load from which new requests are better off on another replica.
local function find_share()
  if args.displacing >= 0 then
    local cheapest = redis.call('ZRANGE', pause_costs, 0, 0, 'WITHSCORES')
    local is_dearer = cheapest[1] and cheapest[1] ~= args.replica
      and tonumber(cheapest[2]) < args.pause_cost
    return (is_dearer or count_others_with_room() > 0) and 0 or math.huge
  end
  local lightest = redis.call('ZRANGE', loads, 0, 1, 'WITHSCORES')
  local other = lightest[lightest[1] == args.replica and 4 or 2]
  if not other then return math.huge end
  return math.ceil((load + other + redis.call('ZCARD', backlog(own_pool))) / 2)
end

-- One replica at a time takes no new work until it is empty enough for the first suspect.
local function is_making_room()
  local key = prefix .. 'making-room'
  if (redis.call('GET', key) or args.replica) ~= args.replica then return false end
  return redis.call('SET', key, args.replica, 'PX', args.lease_ms)
end

-- By priority, and then by arrival, so that neither backlog starves the other.
local function goes_first(place, other)
  if level_of(place) ~= level_of(other) then return level_of(place) < level_of(other) end
  return select(4, read_place(place)) <= select(4, read_place(other))
end

-- Returns a place, the pool whose backlog it is in and, for a suspect, the crowd that it allows.
local function next_in_line()
  local place = serves[MAIN] and redis.call('ZRANGE', suspects, 0, 0)[1]
  if place then
    local failures = redis.call('HGET', record((read_place(place))), 'failures')
    local allowed = CROWD_AFTER_FAILURES[tonumber(failures)]
    if load < allowed then return place, MAIN, allowed end
    if is_making_room() then return end
  end
  place = serves[MAIN] and head_of_backlog(MAIN)
  local prompt = serves[CONTEXT] and head_of_backlog(CONTEXT)
  if prompt and not (place and goes_first(place, prompt)) then return prompt, CONTEXT end
  return place, MAIN
end

local function read_request(place, pool, allowed)
  local id, line, _, arrived = read_place(place)
  local priority, prompt, reserved, fence, checkpoints, forks, ticket, booked, handed, encoded = unpack(
    redis.call('HMGET', record(id), 'priority', 'prompt_tokens', 'reserved_tokens', 'fence', 'checkpoints', 'slots',
    'ticket', 'booked', 'handed_over', 'encoder_tokens'))
  local logged = redis.call('XLEN', log(id))  -- a response has at least one token
  local tokens = (args.overcommits or hands_over) and prompt + logged or reserved
  local length, needed = math.ceil(tokens / args.page_size), 0
  -- A request larger than the whole cache goes to an empty replica, which ends it with an error.
  local unshared = (forks - 1) * (length - math.floor(prompt / args.page_size))
  for _, limit in ipairs(args.page_limits) do needed = needed + math.min(length, limit) + unshared end
  return {
    place = place, pool = pool, allowed = allowed, id = id, line = line, offer = read_offer(ticket),
    booked = pool == MAIN and booked, in_backlog_ms = now - (handed or arrived), waited = math.max(0, now - arrived),
    priority = priority, prompt = prompt + (encoded or 0), logged = logged, fence = fence,
    slots = math.min(forks, args.max_slots), pages = math.min(needed, args.max_pages),
    checkpoints = minds_prefixes and checkpoints or '',
  }
end

local function lease(request)
  local id, line = request.id, request.line
  pages, prompt_tokens = pages - request.pages, prompt_tokens - request.prompt - request.logged
  slots, load, crowd = slots - request.slots, load + request.slots, math.min(crowd, request.allowed or crowd)
  if not request.fence then charge(request.pool, line, request.prompt) end
  if request.allowed then
    redis.call('ZREM', suspects, request.place)
  else
    leave_backlog(request.pool, request.place, line)
  end
  count_out(id, tenant_of(line))
  note_holding(request.checkpoints)
  redis.call('ZADD', leases, now + args.lease_ms, id)
  -- By following the clock, a fence also passes those that a restarted Redis has forgotten.
  redis.call('HSET', record(id), 'owner', args.replica, 'stage', 'context_in_progress',
    'fence', math.max(now, (request.fence or 0) + 1))
  table.insert(claimed, {id, now, request.waited, request.allowed or 0, request.logged,
    hands_over and 1 or 0, request.offer, redis.call('HGETALL', record(id))})
end

-- Returns whether this replica is better placed than some, and any others that are better placed.
local function find_better_placed(request)
  if request.booked == args.replica then return true, {} end
  if request.booked and redis.call('ZSCORE', replicas, request.booked) then return false, {request.booked} end
  local has_moved = request.fence and request.offer == ''
  return find_holders(has_moved and '' or request.checkpoints, load)
end

local function take_bookings()
  local found = {}
  for _, id in ipairs(redis.call('LPOP', bookings(args.replica), MAX_CLAIMS) or {}) do
    local body, ticket, pool = unpack(redis.call('HMGET', record(id), 'body', 'ticket', 'pool'))
    local packed = read_offer(body and pool and ticket)
    if packed ~= '' then table.insert(found, {body, packed}) end
  end
  return found
end

if not serves_queues_model() then return {count_queued(), {}, -1, 0, {}} end
local admitted, new_priority
if args.entries then admitted, new_priority = admit() end
local may_be_overtaken = admitted and #admitted[1] > 0
unpark(now)
local share, blocked, retry_ms, is_for_others = find_share(), -1, math.huge, false
for _ = 1, may_be_overtaken and 0 or MAX_CLAIMS do
  local place, pool, allowed = next_in_line()
  if not place or load >= crowd then break end
  local request = read_request(place, pool, allowed)
  if tonumber(request.priority) < args.displacing then break end
  if request.slots > slots or prompt_tokens <= 0 or request.pages > pages then
    blocked = request.priority
    break
  end
  local is_favoured, others = find_better_placed(request)
  if #others > 0 and park(pool, place, others, now, request.booked and PATIENCE_MS or args.cache_wait_ms) then
    is_for_others = true
  elseif not is_favoured and load >= share and request.in_backlog_ms < PATIENCE_MS then
    retry_ms, is_for_others = PATIENCE_MS - request.in_backlog_ms, is_for_others or #claimed > 0
    break
  else
    lease(request)
  end
end
if is_for_others then
  announce_backlog()
elseif admitted and count_backlogs() > 0 then
  announce_backlog(new_priority)
end
local first_due = redis.call('ZRANGE', parked, 0, 0, 'WITHSCORES')[2]
retry_ms = math.min(retry_ms, first_due and first_due - now or math.huge)
local has_room = blocked == -1 and args.displacing < 0 and slots > 0 and load < crowd
report_load(has_room and load or -1)
return {count_queued(), claimed, blocked, retry_ms < math.huge and retry_ms or 0, take_bookings(), admitted}
