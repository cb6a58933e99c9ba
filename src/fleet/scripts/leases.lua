-- Updates one worker's lease on a key, and decides its slot requests.
--
-- A value is a header, the leases of workers, and the wait queue of nodes.
-- luacheck: read globals PAYLOAD_OFFSET call now pack unpack_from sub min max set_value, ignore 211/handle_op
local HEADER, HEADER_SIZE = "<I6I6I4", 16 -- total slots, next prune time, holder count
local HOLDER, HOLDER_SIZE = "<c8I6I6I6", 26 -- worker ID, sequence number, slots, expiry time
local WAITER, WAITER_SIZE = "<c8I4I6", 18 -- node ID, cost, reservation expiry time
local REQUEST, REQUEST_SIZE = "<I4I4B", 9 -- cost, limit, is_queued

local LEASE_TTL, PRUNE_INTERVAL = 4000, 250
-- Nodes near the head of the queue retry most often, which limits the idle time of a free slot.
local RETRY_STEP, RETRY_MAX = 4, 16
-- A node that retries late loses its reservation after the first TTL, and its entry after the
-- second.
local RESERVATION_TTL, QUEUE_ENTRY_TTL = 15, 500

local find = string.find

-- Removes expired entries. Expiry times from before a backward clock step are clamped or removed.
local function prune_expired(holders, wait_queue)
    local total, live_holders, live_waiters = 0, {}, {}
    for offset = 1, #holders, HOLDER_SIZE do
        local id, sequence, slots, expires_at = unpack_from(HOLDER, holders, offset)
        if expires_at > now then
            total = total + slots
            live_holders[#live_holders + 1] = pack(HOLDER, id, sequence, slots, min(expires_at, now + LEASE_TTL))
        end
    end
    for offset = 1, #wait_queue, WAITER_SIZE do
        local _, _, reserved_until = unpack_from(WAITER, wait_queue, offset)
        if reserved_until + QUEUE_ENTRY_TTL > now and reserved_until < now + LEASE_TTL then
            live_waiters[#live_waiters + 1] = sub(wait_queue, offset, offset + WAITER_SIZE - 1)
        end
    end
    return total, now + PRUNE_INTERVAL, table.concat(live_holders), table.concat(live_waiters)
end

local function decode_value(value)
    if not value or #value < HEADER_SIZE then
        return prune_expired("", "")
    end
    local total, prune_at, count = unpack_from(HEADER, value)
    local holders_end = HEADER_SIZE + count * HOLDER_SIZE
    if holders_end > #value or (#value - holders_end) % WAITER_SIZE ~= 0 then
        return prune_expired("", "")
    end
    local holders, wait_queue = sub(value, HEADER_SIZE + 1, holders_end), sub(value, holders_end + 1)
    if now >= prune_at or prune_at > now + PRUNE_INTERVAL then
        return prune_expired(holders, wait_queue)
    end
    return total, prune_at, holders, wait_queue
end

local function replace_entry(list, offset, size, entry)
    return sub(list, 1, offset - 1) .. entry .. sub(list, offset + size)
end

-- Returns `free` minus the slots reserved for the entries before `queue_offset`.
local function count_unreserved(free, wait_queue, queue_offset)
    for offset = 1, queue_offset - 1, WAITER_SIZE do
        if free <= 0 then
            break
        end
        local _, cost, reserved_until = unpack_from(WAITER, wait_queue, offset)
        if reserved_until >= now then
            free = free - cost
        end
    end
    return free
end

local function handle_op(key, argument)
    local id, node, sequence, released, min_held, max_held, round_trip, requests_offset =
        unpack_from("<c8c8I6I6I6I6I2", argument, PAYLOAD_OFFSET)
    local total, prune_at, holders, wait_queue = decode_value(call("GET", key))
    local holder_offset, stored = find(holders, id, 1, true), 0
    if holder_offset then
        local _, latest
        _, latest, stored = unpack_from(HOLDER, holders, holder_offset)
        if latest >= sequence then
            return pack("<BI6BB", 1, 0, 0, 0) .. string.rep("0", (#argument + 1 - requests_offset) / REQUEST_SIZE)
        end
    end
    -- The bounds differ only by in-flight requests. Clamping repairs a lost key or a lost call.
    local held = max(min_held, min(max_held, stored - released))
    total = total - stored + held

    local total_before, grants, retry = total, {}, 0
    for offset = requests_offset, #argument, REQUEST_SIZE do
        local cost, limit, is_queued = unpack_from(REQUEST, argument, offset)
        local queue_offset = is_queued == 1 and find(wait_queue, node, 1, true) or #wait_queue + 1
        -- Queued requests are FIFO: after one is rejected, so are the following ones.
        local is_eligible = is_queued == 0 or retry == 0
        local is_granted = cost == 0
            or is_eligible and count_unreserved(limit - total, wait_queue, queue_offset) >= cost
        if is_granted then
            held, total = held + cost, total + cost
            wait_queue = replace_entry(wait_queue, queue_offset, WAITER_SIZE, "")
        elseif is_queued == 1 and is_eligible then
            retry = min(RETRY_STEP * (1 + (queue_offset - 1) / WAITER_SIZE), RETRY_MAX)
            local waiter = pack(WAITER, node, cost, now + retry + round_trip + RESERVATION_TTL)
            wait_queue = replace_entry(wait_queue, queue_offset, WAITER_SIZE, waiter)
        end
        grants[#grants + 1] = is_granted and "1" or "0"
    end

    local holder = held > 0 and pack(HOLDER, id, sequence, held, now + LEASE_TTL) or ""
    holders = replace_entry(holders, holder_offset or #holders + 1, HOLDER_SIZE, holder)
    local header = pack(HEADER, total, prune_at, #holders / HOLDER_SIZE)
    -- The number of these keys is bounded by the requests in flight, so write even above maxmemory.
    set_value(key, header .. holders .. wait_queue, #holders + #wait_queue > 0 and LEASE_TTL or 1, true)
    return pack("<BI6BB", 0, total_before, min(#wait_queue, 1), retry) .. table.concat(grants)
end


