-- Applies the remaining operations of a billing zone in order. An operation has a sum key and a row key.
-- usage/billing/report.rs defines an argument, and usage/billing/stored.rs the row.
--
-- An operation carries its writer's state, not a change. The writer's usage is `adjustment + debited`:
-- the node owns the first, and Redis advances the second when it admits a request.
-- luacheck: read globals PAYLOAD_OFFSET call now pack unpack_from sub floor set_value accept_sequence prepare_row
-- luacheck: read globals keys arguments op_count, globals values replies
local function run_op(index)
    local sum_key, row_key, argument = keys[index], keys[index + op_count], arguments[index]
    local sum, old_row = values[sum_key] or values[index], values[row_key] or values[index + op_count]
    local deadline, cost, count, ceiling, period_end, generation, terms, known_credit, id, sequence, since_fence,
        boot_id, adjustment, confirmed_debited, cold_offset =
        unpack_from("<dddddc8c8dc5ddBddx", argument, PAYLOAD_OFFSET)

    -- `start` and `position` are the offsets of the period and of the writer in `row`.
    local status, row, start, position, flags, ttl = prepare_row(sum, old_row, argument, cold_offset, {
        period_end = period_end, generation = generation, terms = terms, credit = known_credit, id = id,
        fence = sequence - since_fence, is_read_only = since_fence == 0,
    })
    local created_at, stored_end, used, _, credit = unpack_from("<I6I6I6c8I6", row, start)

    -- `detail` is Redis's time, or for a duplicate how far the stored sequence number is ahead.
    local admitted, own_usage, interval, detail = 0, 0, 0, now
    if now > deadline or count > 0 and now > stored_end then
        status = 4 -- Status::Expired
    elseif position then
        local last_sequence, seen, last_boot_id, last_adjustment, debited = unpack_from("<I4I3Bi6I6", row, position + 5)
        local distance = (sequence - last_sequence + 2147483648) % 4294967296 - 2147483648
        seen = accept_sequence(distance, seen, since_fence)
        if not seen then
            -- An earlier process has used this number, so the node's state file was outdated.
            status, detail = 5, distance == 0 and boot_id ~= last_boot_id and 2147483648 or -distance
        else
            used = used - last_adjustment - debited
            if distance >= since_fence or debited < confirmed_debited then
                debited = confirmed_debited
            end
            if distance < 0 then
                sequence, adjustment = last_sequence, last_adjustment
            end
            used = used + adjustment + debited
            local free_permits = ceiling + credit - used
            admitted = count * cost <= free_permits and count or free_permits > 0
                and floor(free_permits / cost) or 0
            used, debited = used + admitted * cost, debited + admitted * cost
            used, own_usage = used < 0 and 0 or used > 2e14 and 2e14 or used, adjustment + debited
            interval = now > created_at and (now - created_at) / 14400000 + 1 or 1
            interval = interval > 255 and 255 or interval
            row = pack("<c0I6c0I4I3Bi6I6Bc0", sub(row, 1, start + 11), used, sub(row, start + 18, position + 4),
                sequence % 4294967296, seen, boot_id, adjustment, debited, interval, sub(row, position + 26))
            sum = sub(row, 1, 24)
            local ttl_text = string.format("%d", ttl)
            if set_value(row_key, row, ttl_text, old_row or values[index]) then
                call("SET", sum_key, sum, "PX", ttl_text)
                values[sum_key], values[row_key] = sum, row
            else
                status = 3 -- Status::OutOfMemory
            end
        end
    end
    return pack("<ddddddc52", status, flags, admitted, used - own_usage, interval, detail, sub(row, start))
end

for index = 1, op_count do
    replies[index] = replies[index] or run_op(index)
end
return table.concat(replies)
