-- The operations of a heartbeat. A payload starts with an index into `handlers`.
-- luacheck: read globals PAYLOAD_OFFSET call now max_clock_skew pack unpack_from sub floor max set_value
-- luacheck: ignore 211/handle_op

-- Registers a node, and returns the node count, the node's rank and `now`. The value lists the node
-- IDs seen in the current period. The count is the maximum over this period and the previous one.
local function register_node(key, argument, offset)
    local PERIOD, TTL, HEADER, HEADER_SIZE, ID_SIZE = 4000, "3600000", "<I6I6I4I4", 20, 8
    local id, known_count = unpack_from("<c8d", argument, offset)
    local current_period = floor(now / PERIOD)
    local created_at, period, previous_count, reserved, ids = now, current_period, known_count, 0, ""
    -- MGET also verifies the permission that usage.lua needs.
    local stored = call("MGET", key)[1]
    if stored and #stored >= HEADER_SIZE and (#stored - HEADER_SIZE) % ID_SIZE == 0 then
        created_at, period, previous_count, reserved = unpack_from(HEADER, stored)
        ids = sub(stored, HEADER_SIZE + 1)
    end
    if period < current_period or period * PERIOD > now + max_clock_skew then
        -- After a gap, the stored period may be incomplete because of an outage.
        previous_count = max(#ids / ID_SIZE, period + 1 == current_period and 0 or previous_count)
        period, ids = current_period, ""
    end
    local id_offset = string.find(ids, id, 1, true)
    if not id_offset then
        id_offset, ids = #ids + 1, ids .. id
    end

    local value = pack(HEADER, created_at, period, previous_count, reserved) .. ids
    if value ~= stored then
        set_value(key, value, TTL, true)
    else
        -- A no-op write, which detects a read-only replica or an out-of-memory Redis.
        set_value(key, "", TTL, false, "NX")
    end
    return pack("<ddd", max(#ids / ID_SIZE, previous_count), (id_offset - 1) / ID_SIZE, now)
end

-- Appends items to a feed, and returns those after `read_offset`. The value is the creation time,
-- the total number of bytes appended, and the last MAX_BYTES of them.
local function sync_feed(key, argument, offset)
    -- The TTL exceeds that of usage keys, so volatile-ttl evicts a feed last.
    local TTL, MAX_BYTES = "3024000000", 12 * 2048
    local known_created_at, read_offset, items_offset = unpack_from("<dd", argument, offset)
    local created_at, length, items, new_items = now, 0, "", sub(argument, items_offset)
    local stored = call("GET", key)
    if stored and #stored >= 12 and #stored % 12 == 0 then
        created_at, length = unpack_from("<I6I6", stored)
        items = sub(stored, 13)
    end
    if new_items ~= "" or length == 0 and created_at == now then
        length, items = length + #new_items, sub(items .. new_items, -MAX_BYTES)
        set_value(key, pack("<I6I6", created_at, length) .. items, TTL, true)
    end
    -- A node may have reported usage before its first read, so that read gets the stored items.
    local unread_bytes = known_created_at == created_at and length - read_offset
        or known_created_at == 0 and #items or length
    local has_gap = (unread_bytes < 0 or unread_bytes > #items) and 1 or 0
    return pack("<ddd", created_at, length, has_gap) .. (unread_bytes > 0 and sub(items, -unread_bytes) or "")
end

-- Verifies that the shard of `key` runs the commands of usage.lua. It stores nothing.
local function probe_shard(key)
    call("MGET", key)
    set_value(key, "", "1", false, "XX")
    return ""
end

local handlers = { register_node, sync_feed, probe_shard }
local function handle_op(key, argument)
    return handlers[string.byte(argument, PAYLOAD_OFFSET)](key, argument, PAYLOAD_OFFSET + 1)
end

