-- Lists the stored rows of a billing zone. It writes nothing, and a key only selects the shard.
-- luacheck: read globals PAYLOAD_OFFSET call pack sub unpack_from redis, ignore 211/handle_op
local LIST_SLOT_RANGES, IDENTIFY_SHARD = 0, 1
local DIGEST_LENGTH = 32

-- `shard_id` changes with a restart, a failover and a slot migration, which invalidate a cursor.
local server_info = call("INFO", "server")
local id_parts = { (assert(string.match(server_info, "run_id:(%x+)"), "INFO has no run_id")) }
local range_by_node = {}
for _, range in ipairs(string.find(server_info, "_mode:cluster", 1, true) and call("CLUSTER", "SLOTS") or {}) do
    local first_slot, last_slot, node = range[1], range[2], range[3][3]
    id_parts[#id_parts + 1] = first_slot .. "-" .. last_slot .. node
    range_by_node[node] = pack("<I2I2", first_slot, last_slot)
end
table.sort(id_parts)
local shard_id = sub(redis.sha1hex(table.concat(id_parts, " ")), 1, 8)

-- A key has a sum named NAME, a row named ROW_PREFIX .. NAME .. "}", or both.
local function scan_rows(cursor, count, name_prefix, row_prefix)
    local pattern = "*" .. string.gsub(name_prefix, "%p", "\\%0") .. "*"
    local page = call("SCAN", cursor, "MATCH", pattern, "COUNT", count)
    local frames = { shard_id, page[1], "\0" }
    for _, found_name in ipairs(page[2]) do
        local is_row = sub(found_name, 1, #row_prefix) == row_prefix
        local name = is_row and sub(found_name, #row_prefix + 1, -2) or found_name
        if #name == #name_prefix + DIGEST_LENGTH and sub(name, 1, #name_prefix) == name_prefix then
            local values = call("MGET", name, row_prefix .. name .. "}")
            if is_row or not values[2] then
                local sum, row = values[1] or "", values[2] or ""
                frames[#frames + 1] = sub(name, -DIGEST_LENGTH) .. pack("<I4I4", #sum, #row) .. sum .. row
            end
        end
    end
    return table.concat(frames)
end

local function handle_op(_, argument)
    local action, count, offset = unpack_from("<BI2", argument, PAYLOAD_OFFSET)
    if action == LIST_SLOT_RANGES then
        local ranges = {}
        for _, range in pairs(range_by_node) do
            ranges[#ranges + 1] = range
        end
        return table.concat(ranges)
    elseif action == IDENTIFY_SHARD then
        return shard_id
    end
    local cursor, name_prefix, row_prefix = unpack_from("sss", argument, offset)
    return scan_rows(cursor, count, name_prefix, row_prefix)
end

