-- Applies the remaining operations of a window or a bucket in order.
-- luacheck: read globals call now pack sub set_value apply_op keys arguments op_count, globals values replies
local call_time = now
-- Formatting a number is slow, and most keys of a call have the same TTL.
local last_ttl, ttl_text

local function run_op(index)
    local key, companion_key = keys[index], keys[index + op_count]
    local old_value = values[key] or values[index]
    local reply, value, ttl, mark, companion =
        apply_op(arguments[index], old_value, values[companion_key] or values[index + op_count])
    -- advance_clock must not affect the next key.
    now = call_time -- luacheck: ignore 121
    if not value then
        return reply
    elseif ttl ~= last_ttl then
        last_ttl, ttl_text = ttl, string.format("%d", ttl)
    end
    if not set_value(key, value, ttl_text, old_value or mark > 0) then
        return pack("<d", 3) .. sub(reply, 9) -- Status::OutOfMemory
    elseif companion then
        call("SET", companion_key, companion, "PX", ttl_text)
    end
    values[key], values[companion_key or 0] = value, companion
    return reply
end

for index = 1, op_count do
    replies[index] = replies[index] or run_op(index)
end
return table.concat(replies)
