-- The fast path of a window: a debit far below the limit, with no report and no expired batch. The
-- result equals that of window.lua.
-- luacheck: read globals PAYLOAD_OFFSET try_call now pack unpack_from sub keys arguments op_count
-- luacheck: globals values replies is_complete
for index = 1, op_count do
    local key, argument = keys[index], arguments[index]
    local value, reply = values[key] or values[index], false
    local action, deadline, cost, count, known_created_at, known_mark, limit, length, max_batch_size,
        max_batch_span, id, sequence, since_fence, debited, ttl_text, report_offset =
        unpack_from("<Bxdddddddddc10ddds", argument, PAYLOAD_OFFSET)
    local permits = cost * count
    if action == 1 and permits > 0 and report_offset > #argument and known_mark == 0 and now <= deadline
        and not replies[key] then
        local position = value and string.find(value, id, 31, true)
        if position then
            local created_at, used, mark, table_size = unpack_from("<I6I4I6xxxxI6", value)
            local last_sequence, seen, last_debited = unpack_from("<I3I7I6", value, position + 30)
            if mark == 0 and #value > 30 + table_size and sequence == last_sequence + 1 and since_fence > 1
                and last_debited >= debited and (known_created_at == 0 or known_created_at == created_at) then
                local newest_at, newest_size = unpack_from("<I6I4", value, #value - 9)
                local oldest_at = #value == 40 + table_size and newest_at or unpack_from("<I6", value, 31 + table_size)
                used = used + permits
                if oldest_at + length > now and used + cost <= limit and newest_size + permits <= max_batch_size
                    and newest_at <= now and now - newest_at <= max_batch_span then
                    reply = pack("<dddddddd", 0, created_at, 0, count, newest_at, used, oldest_at + length - now, 0)
                    value = pack("<I6I4c0I3I7I10I10c0I4", created_at, used, sub(value, 11, position + 29), sequence,
                        (seen * 2 + 1) % 2 ^ 24, last_debited + permits, newest_at, sub(value, position + 60, -5),
                        newest_size + permits)
                end
            end
        elseif not value and known_created_at == 0 and since_fence == 1 and permits + cost <= limit then
            reply = pack("<dddddddd", 1, now, 0, count, now, permits, length, 0)
            value = pack("<I6I4I10I10c10I20I3I7I10I10I6I4", now, permits, 0, 60, id, 0, sequence, 2 ^ 24 - 1,
                debited + permits, now, now, permits)
        end
    end
    if not (reply and try_call("SET", key, value, "PX", ttl_text).ok) then
        reply, replies[key], is_complete = false, true, false
    elseif index < op_count then
        values[key] = value
    end
    replies[index] = reply
end
if is_complete then
    return op_count == 1 and replies[1] or table.concat(replies)
end

