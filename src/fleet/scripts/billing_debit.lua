-- The fast path of a billing zone: a known writer's next operation in the newest period, which fits
-- and changes no terms. The result equals that of billing.lua, which describes the fields.
-- luacheck: read globals PAYLOAD_OFFSET call try_call now pack unpack_from sub keys arguments op_count
-- luacheck: globals values replies is_complete
for index = 1, op_count do
    local sum_key, row_key = keys[index], keys[index + op_count]
    local sum, row, reply = values[sum_key] or values[index], values[row_key] or values[index + op_count], false
    local deadline, cost, count, ceiling, period_end, generation, terms, known_credit, id, sequence, since_fence,
        boot_id, adjustment, confirmed_debited, is_plain =
        unpack_from("<dddddc8c8dc5ddBddB", arguments[index], PAYLOAD_OFFSET)
    local position = is_plain == 1 and since_fence > 1 and now <= deadline and now < period_end and row
        and not replies[sum_key] and sum == sub(row, 1, 24) and string.find(row, id, 53, true)
    if position and position % 26 == 1 then
        local created_at, stored_end, used, stored_generation, credit, stored_terms, writer_count =
            unpack_from("<I6I6I6c8I6c8I2", row)
        if stored_end + 1 == period_end and stored_generation == generation and stored_terms == terms
            and credit >= known_credit and position < 53 + 26 * writer_count then
            local last_sequence, seen, last_adjustment, debited = unpack_from("<I4I3xi6I6", row, position + 5)
            local permits, interval = cost * count, (now - created_at) / 14400000 + 1
            used = used - last_adjustment + adjustment + permits
            if sequence == last_sequence + 1 and debited >= confirmed_debited and used >= permits
                and used <= ceiling + credit and used <= 2e14 and interval >= 1 and interval < 255 then
                row = pack("<c0I6c0I4I3Bi6I6Bc0", sub(row, 1, 12), used, sub(row, 19, position + 4), sequence,
                    (seen * 2 + 1) % 2 ^ 24, boot_id, adjustment, debited + permits, interval, sub(row, position + 26))
                reply = pack("<ddddddc52", 0, 0, count, used - adjustment - debited - permits, interval, now, row)
            end
        end
    end
    -- SET with KEEPTTL is cheaper than with a TTL, and fails only if Redis is out of memory.
    if reply and try_call("SET", row_key, row, "KEEPTTL").ok then
        sum = sub(row, 1, 24)
        call("SET", sum_key, sum, "KEEPTTL")
        if index < op_count then
            values[sum_key], values[row_key] = sum, row
        end
    else
        reply, replies[sum_key], is_complete = false, true, false
    end
    replies[index] = reply
end
if is_complete then
    return op_count == 1 and replies[1] or table.concat(replies)
end

