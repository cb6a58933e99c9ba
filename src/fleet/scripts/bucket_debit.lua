-- The fast path of a bucket: a debit that fits, with no report and no reset. The result equals that of
-- bucket.lua.
-- luacheck: read globals PAYLOAD_OFFSET call try_call now pack unpack_from sub floor keys arguments op_count
-- luacheck: globals values replies is_complete
for index = 1, op_count do
    local key, companion_key, argument = keys[index], keys[index + op_count], arguments[index]
    local value, companion = values[key] or values[index], values[companion_key] or values[index + op_count]
    local action, deadline, cost, count, known_created_at, known_mark, limit, daily_rate, _, _,
        id, sequence, since_fence, debited, ttl_text, report_offset =
        unpack_from("<Bxdddddddddc10ddds", argument, PAYLOAD_OFFSET)
    local permits, reply = cost * count, false
    if action == 1 and permits > 0 and report_offset > #argument and known_mark == 0 and now <= deadline
        and not replies[key] then
        local created_at, level, updated_at, writers, last_sequence, seen, last_debited = now, 0, now
        local position = value and #value == 18 and companion and string.find(companion, id, 7, true)
        if position then
            created_at, updated_at, level = unpack_from("<I6I6I6", value)
            last_sequence, seen, last_debited = unpack_from("<I3I7I6", companion, position + 30)
            level = level - floor((now - updated_at) * daily_rate / 1440)
        end
        level = (level > 0 and level or 0) + permits * 60000
        local drain_ms = -floor(-level * 1440 / daily_rate)
        if level <= limit * 60000 and drain_ms < 1e13 and updated_at <= now
            and (known_created_at == 0 or value and known_created_at == created_at) then
            if not value then
                writers = pack("<I6c10I20I3I7I10I10", now, id, 0, sequence,
                    since_fence > 24 and 0 or 2 ^ 24 - 2 ^ (since_fence - 1), debited + permits, now + drain_ms)
            elseif position and sequence == last_sequence + 1 and since_fence > 1 and last_debited >= debited
                and unpack_from("<I6", companion) == created_at then
                writers = pack("<c0I3I7I10I10c0", sub(companion, 1, position + 29), sequence, (seen * 2 + 1) % 2 ^ 24,
                    last_debited + permits, now + drain_ms, sub(companion, position + 60))
            end
        end
        if writers then
            reply = pack("<dddddddd", value and 0 or 1, created_at, 0, count, 0, level, 0, 0)
            value, companion = pack("<I6I6I6", created_at, now, level), writers
            ttl_text = drain_ms < 1000 and "2000" or string.format("%d", drain_ms - drain_ms % 1000 + 2000)
        end
    end
    if reply and try_call("SET", key, value, "PX", ttl_text).ok then
        call("SET", companion_key, companion, "PX", ttl_text)
        if index < op_count then
            values[key], values[companion_key] = value, companion
        end
    else
        reply, replies[key], is_complete = false, true, false
    end
    replies[index] = reply
end
if is_complete then
    return op_count == 1 and replies[1] or table.concat(replies)
end

