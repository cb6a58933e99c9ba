-- Stores the latest version of each ban, override and back-off in one lexicographically sorted set.
-- A member's first byte is its type:
--   H  header: the creation time and the last sequence number
--   L  log: the sequence number, ID, end time and payload
--   I  index: the ID, sequence number, retained_until, end time (0 for an automatic ban) and version
--   E  expiry index of automatic bans, which are evicted first: retained_until and the ID
--   F  expiry index of all other entries
--   K  checkpoint: a last sequence number that a node has seen. A rollback removes the newest ones.
-- luacheck: read globals ARGV KEYS PAYLOAD_OFFSET call now pack unpack_from sub floor min max read_info_field
local TTL, PAGE_SIZE, MIN_RETENTION, MIN_MANUAL_VERSION = "3024000000", 256, 60000, 2 ^ 32
local BACKOFF_TOPIC, LOG_ID_RANGE = 3, 2 ^ 20
-- Sequence numbers are microseconds. One checkpoint per period is kept, for at least a minute.
local CHECKPOINT_PERIOD, CHECKPOINT_RETENTION, RECENT_SPAN = 10000, 60000000, 5000000
local MAX_ENTRIES = 300000 + CHECKPOINT_RETENTION / CHECKPOINT_PERIOD / 3 + 1
-- ID, time to live, retention, version, uncertainty, is_automatic and the payload's length
local UPDATE = "<c25ddddBB"

local key, argument = KEYS[1], ARGV[1]

local function find_range(from, to, count)
    return call("ZRANGEBYLEX", key, from, to, "LIMIT", "0", count)
end

local function find_by_prefix(prefix)
    local member = find_range("[" .. prefix, "+", "1")[1]
    return member and sub(member, 1, #prefix) == prefix and member
end

local function decode_index(index)
    local id, sequence, retained_until, ends_at, version = unpack_from(">xc25I7I6I6I6", index)
    local entry = { id = id, sequence = sequence, retained_until = retained_until, is_automatic = ends_at == 0 }
    -- Release 0.2 stores version 0 when it restores an entry.
    entry.version = string.byte(id, 9) == BACKOFF_TOPIC and ends_at
        or max(version, entry.is_automatic and 0 or MIN_MANUAL_VERSION)
    return entry
end

local function find_log_member(entry)
    return find_by_prefix(pack(">c1I7", "L", entry.sequence))
end

local function remove_entry(index)
    local entry = decode_index(index)
    local expiry = pack(">c1I6c25", entry.is_automatic and "E" or "F", entry.retained_until, entry.id)
    call("ZREM", key, index, expiry, find_log_member(entry) or index)
end

local function remove_range(from, to, count)
    for _, member in ipairs(find_range(from, to, count)) do
        remove_entry(find_by_prefix("I" .. sub(member, 8)))
    end
end

local function encode_update(log_member, entry)
    local id, ends_at, payload_offset = unpack_from(">c25I6", log_member, 9)
    entry = entry or decode_index(find_by_prefix("I" .. id))
    local payload, retention = sub(log_member, payload_offset), max(entry.retained_until - now, 0)
    return pack(UPDATE, id, ends_at - now, retention, entry.version, 0, 0, #payload) .. payload
end

-- Stores each update whose version is greater than the stored one, and appends the resulting entry
-- to `updates`. Returns the last sequence number.
local function write_updates(offset, last_sequence, updates)
    while offset <= #argument do
        local id, ttl, retention, version, uncertainty, is_automatic, payload
        id, ttl, retention, version, uncertainty, is_automatic, payload, offset =
            unpack_from(UPDATE .. "c0", argument, offset)
        version = string.byte(id, 9) == BACKOFF_TOPIC and now + ttl or version
        local index = find_by_prefix("I" .. id)
        local entry = index and decode_index(index) or { version = -1, retained_until = 0 }
        if version > entry.version then
            -- A node overestimates Redis's time. After this correction, any later change wins.
            entry.version = max(min(version, now), version - uncertainty, entry.version + 1)
            entry.retained_until = max(entry.retained_until, now + max(ttl, retention, MIN_RETENTION))
            -- Sequence numbers are derived from the clock, so that a failover does not reuse one.
            last_sequence = max(last_sequence + 1, now * 1000)
            if index then
                remove_entry(index)
            end
            local log_member = pack(">c1I7c25I6", "L", last_sequence, id, now + ttl) .. payload
            call("ZADD", key, "0", log_member,
                "0", pack(">c1c25I7I6I6I6", "I", id, last_sequence, entry.retained_until,
                    is_automatic == 1 and 0 or now + ttl, entry.version),
                "0", pack(">c1I6c25", is_automatic == 1 and "E" or "F", entry.retained_until, id))
            updates[#updates + 1] = encode_update(log_member, entry)
        else
            updates[#updates + 1] = encode_update(find_log_member(entry), entry)
        end
    end
    return last_sequence
end

-- Returns the checkpoint in the period of `sequence`, or 0.
local function find_checkpoint(sequence)
    local start = sequence - sequence % CHECKPOINT_PERIOD
    local member = find_range(pack(">c2I7", "[K", start), pack(">c2I7", "(K", start + CHECKPOINT_PERIOD), "1")[1]
    return member and unpack_from(">xI7", member) or 0
end

local function add_checkpoint(sequence)
    local previous = find_checkpoint(sequence)
    if previous ~= sequence then
        call("ZADD", key, "0", pack(">c1I7", "K", sequence))
        -- The newest of the expired checkpoints stays, because a node may have seen it recently.
        local removed = find_range("[K", pack(">c2I7", "(K", sequence - CHECKPOINT_RETENTION), "16")
        removed[max(#removed, 1)] = pack(">c1I7", "K", previous)
        call("ZREM", key, unpack(removed))
    end
end

local function read_log(after_sequence)
    return find_range(pack(">c2I7", "[L", after_sequence + 1), "(M", PAGE_SIZE)
end

local function sync_policy()
    local known_log_id, checkpoint, read_sequence, offset = unpack_from("<ddd", argument, PAYLOAD_OFFSET)
    local header, updates = find_by_prefix("H"), {}
    if not header and offset > #argument then
        return pack("<c1dddddd", "+", now, 0, 0, 0, min(checkpoint, 1), 0)
    end
    -- PEXPIRE is a write, so it also lets the script continue above maxmemory.
    call("PEXPIRE", key, TTL)
    local created_at, previous_sequence = now, 0
    if header then
        created_at, previous_sequence = unpack_from(">xI6I7", header)
    end
    -- A new primary may reuse a checkpoint's period, so the ID includes the server's.
    local log_id = (created_at + tonumber(read_info_field("server", "run_id:(%x%x%x%x%x)"), 16)) % LOG_ID_RANGE
    local is_lost = checkpoint > 0 and (known_log_id ~= log_id or find_checkpoint(checkpoint) < checkpoint)
    if is_lost then
        checkpoint, read_sequence = 0, 0
    end

    local last_sequence = write_updates(offset, previous_sequence, updates)
    if last_sequence ~= previous_sequence then
        call("ZADD", key, "0", pack(">c1I6I7", "H", created_at, last_sequence))
        call("ZREM", key, header or "H")
        call("PEXPIRE", key, TTL)
    end
    add_checkpoint(last_sequence)
    remove_range("[E", pack(">c2I6", "(E", now), PAGE_SIZE)
    remove_range("[F", pack(">c2I6", "(F", now), PAGE_SIZE)
    local excess = math.ceil((call("ZCARD", key) - 1) / 3 - MAX_ENTRIES)
    if excess > 0 then
        remove_range("[E", "(G", excess)
    end

    local page, recent_page = read_log(read_sequence), {}
    local has_next_page = #page == PAGE_SIZE
    if has_next_page then
        -- A node that is catching up also gets the newest entries since its previous read.
        local span = min(last_sequence - checkpoint, RECENT_SPAN)
        repeat
            recent_page, span = read_log(last_sequence - span), floor(span / 2)
        until #recent_page < PAGE_SIZE
    end
    for _, members in ipairs({ page, recent_page }) do
        for _, member in ipairs(members) do
            updates[#updates + 1] = encode_update(member)
        end
    end
    read_sequence = has_next_page and unpack_from(">xI7", page[PAGE_SIZE]) or last_sequence
    return pack("<c1dddddd", "+", now, log_id, last_sequence, read_sequence, is_lost and 1 or 0,
        has_next_page and 1 or 0) .. table.concat(updates)
end

-- An error here, such as a denied command, is no outage of the zones' counting.
local is_success, result = pcall(sync_policy)
return is_success and result or "-" .. sub(type(result) == "table" and result.err or result, 1, 300)
