-- Returns the server's ID and its count of evicted keys. A key only selects the shard.
-- luacheck: read globals pack read_info_field, ignore 211/handle_op
local reply = pack("<dd", tonumber(read_info_field("server", "run_id:(%x%x%x%x%x%x%x%x)"), 16),
    tonumber(read_info_field("stats", "\nevicted_keys:(%d+)")))

local function handle_op()
    return reply
end

