-- A SET that handles an out-of-memory Redis.
-- luacheck: read globals call try_call, ignore 211/set_value
local is_out_of_memory = false

-- Runs SET with the options in `...`. If Redis is out of memory, it writes only if `is_required`.
-- Returns whether it wrote.
local function set_value(key, value, ttl, is_required, ...)
    if not is_out_of_memory then
        local result = try_call("SET", key, value, "PX", ttl, ...)
        if not (result and result.err) then
            return true
        elseif not string.find(result.err, "OOM", 1, true) then
            return call("SET", key, value, "PX", ttl, ...) -- Raises Redis's own error.
        end
        is_out_of_memory = true
    end
    -- A script may exceed maxmemory after its first write, and PEXPIRE is a write without allocation.
    if is_required and type(try_call("PEXPIRE", key, ttl)) == "number" then
        call("SET", key, value, "PX", ttl, ...)
        return true
    end
    return false
end

