-- The work of admit.lua, with which claim.lua can begin.

local MAX_OVERTAKING, MAX_LINES = 32, 8

local function create_record(item)
  redis.call('HSET', record(item.id),
    'format', FORMAT, 'digest', item.digest, 'channel', item.channel, 'entry', item.entry)
end

-- The id's log and channel belong to the earlier request, and must hear nothing of this one.
local function refuse_taken_id(item, owners_channel)
  local cause = item.error or
    {code = 'id_conflict', message = 'id: a different request already has this id.'}
  add_dead_letter(item.id, cause, item, item.excerpt)
  if item.channel ~= owners_channel then
    local response = {request_id = item.id, offset = 0, is_final = true, error = cause}
    publish(item.channel, {cmsgpack.pack(response)})
  end
end

local function check_limits(tenant, slots)
  local whose, limit = 'The queue', max_queue_size
  if count_backlogs() + count_forks() + slots <= limit then
    whose, limit = 'The queue of ' .. tenant, select(2, passes_limit(tenant, slots))
  end
  return limit and {code = 'queue_full',
    message = whose .. ' is at its limit of ' .. limit .. ' requests; try again later.'}
end

local function take_in(item)
  local entry, digest, channel =
    unpack(redis.call('HMGET', record(item.id), 'entry', 'digest', 'channel'))
  if entry and entry ~= item.entry then
    if digest ~= item.digest then refuse_taken_id(item, channel) end
    return
  end
  if not entry then  -- a bare XADD, which no script has held to the limits yet
    create_record(item)
    item.error = item.error or check_limits(item.tenant, item.slots)
    if not item.error then
      assign_line(item.id, item.entry, item.priority, item.tenant, item.allotted_ms, item.slots,
        item.open_sequences)
    end
  end
  if item.error then
    add_dead_letter(item.id, item.error, item, item.excerpt)
    return finish_with(item.id, {error = item.error})
  end
  store_and_enqueue(item.id, item)
end

-- Another scheduler may still hold the request that this entry cancels: leave it for a later read.
local function comes_too_early(item)
  return item.cancel and redis.call('EXISTS', record(item.id)) == 0
    and #redis.call('XRANGE', intake, '-', '(' .. item.entry, 'COUNT', 1) > 0
end

-- The first places of some of a level's lines after `last`, and the last of those lines.
local function places_in_turn(level, last, admitted)
  local lines, places = {}, {}
  while #lines < MAX_LINES do
    local after = level_of(last) == level and last .. AFTER_ALL or level
    local place = places_between(arrivals, after, level .. AFTER_ALL, 1)[1]
    if not place then last = '' break end
    last = select(2, read_place(place))
    if not admitted[last] then table.insert(lines, last) end
  end
  for _, line in ipairs(lines) do
    local count = math.floor(MAX_OVERTAKING / #lines)
    for _, place in ipairs(places_between(arrivals, line, line .. AFTER_ALL, count)) do
      table.insert(places, place)
    end
  end
  return places, last
end

-- Returns admit.lua's reply, and the highest priority that is new in the backlog.
local function admit()
  local lowest_priority, highest_priority, admitted = 1, 0, {}
  for _, item in ipairs(args.entries) do
    -- Two schedulers can both have read an entry. The one that deletes it takes it in.
    if not comes_too_early(item) and leave_intake(item.id, item.entry) then
      if item.cancel then cancel(item.id) else take_in(item) end
      if item.priority then
        lowest_priority = math.min(lowest_priority, item.priority)
        highest_priority = math.max(highest_priority, item.priority)
        admitted[line_of(item.priority, item.tenant)] = true
      end
    end
  end

  local level, last_line = level_of(line_of(lowest_priority, '')), args.last_line
  local places = places_between(arrivals, '', level, MAX_OVERTAKING)
  if #places == 0 and last_line then
    places, last_line = places_in_turn(level, last_line, admitted)
  end
  -- If the caller dies with these, the stream still has them in their turn.
  local overtaking = {}
  for _, place in ipairs(places) do
    local entry = select(3, read_place(place))
    redis.call('ZREM', arrivals, place)
    overtaking[#overtaking + 1] = redis.call('XRANGE', intake, entry, entry)[1]
  end
  return {overtaking, last_line or ''}, highest_priority
end

