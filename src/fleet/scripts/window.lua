-- The sliding window. A value is the creation time and the usage, then batches of permits, oldest
-- first. A batch has the timestamp of its first permit and expires one window later, so every
-- counted permit was admitted within the window.
--
-- Empty batches precede the others: the time of a reset or 0, the size of the writer table, and that
-- table. Release 0.2 skips them. A writer's time is that of the batch of its last debit.
-- luacheck: read globals now pack unpack_from sub min max RESET REPLY decode_op advance_clock check_op
-- luacheck: read globals open_writer read_item close_writer count_admitted get_status, ignore 211/apply_op
local BATCH = "<I6I4"

-- Adds `permits` to the batch before `timestamp` if that stays within `max_size` and `max_span`,
-- or else inserts a batch. Returns the batches, the timestamp of the one that holds `permits`, and
-- true if that one was appended.
local function add_batch(batches, timestamp, permits, max_size, max_span)
    local offset = #batches - 9
    while offset > 0 do
        local opened_at, count = unpack_from(BATCH, batches, offset)
        local can_merge = opened_at < timestamp and count + permits <= max_size and timestamp - opened_at <= max_span
        if opened_at == timestamp or can_merge then
            local merged = pack(BATCH, opened_at, count + permits)
            return sub(batches, 1, offset - 1) .. merged .. sub(batches, offset + 10), opened_at
        elseif opened_at < timestamp then
            break
        end
        offset = offset - 10
    end
    local is_appended, inserted = offset + 9 == #batches, pack(BATCH, timestamp, permits)
    return sub(batches, 1, offset + 9) .. inserted .. sub(batches, offset + 10), timestamp, is_appended
end

-- Maps each batch with `transform`, newest first, and drops empty ones. Also returns the usage.
local function map_batches(batches, transform)
    local mapped, used = {}, 0
    for offset = #batches - 9, 1, -10 do
        local timestamp, count = transform(unpack_from(BATCH, batches, offset))
        mapped[(offset + 9) / 10], used = count > 0 and pack(BATCH, timestamp, count) or "", used + count
    end
    return table.concat(mapped), used
end

-- Returns the milliseconds until the oldest `permits` permits have expired.
local function get_expiry_ms(batches, length, permits)
    for offset = 1, #batches, 10 do
        local timestamp, count = unpack_from(BATCH, batches, offset)
        permits = permits - count
        if permits <= 0 then
            return timestamp + length - now
        end
    end
    return length
end

-- Removes `permits` from the batches at or before `charged_at`, newest first. Also returns the usage,
-- and the permits that it did not find.
local function refund(batches, permits, charged_at)
    local remaining_batches, used = map_batches(batches, function(opened_at, count)
        local refunded = opened_at <= charged_at and min(permits, count) or 0
        permits = permits - refunded
        return opened_at, count - refunded
    end)
    return remaining_batches, used, permits
end

local function apply_op(argument, value)
    local op, length, max_batch_size, max_batch_span = decode_op(argument)
    local limit, known_mark = op.limit, op.known_mark
    local created_at, mark, used, writers, batches, is_changed = 0, 0, 0, "", "", false
    if value and #value >= 10 and #value % 10 == 0 then
        local offset = 11
        created_at, used = unpack_from(BATCH, value)
        local first_time, first_count, table_size, second_count = unpack_from("<I6I4I6I4", value
            .. string.rep("\1", 20), 11)
        if first_count == 0 then
            mark, offset = first_time + length > now and first_time or 0, 21
            if second_count == 0 then
                writers, offset = sub(value, 31, 30 + table_size), 31 + table_size
            end
        end
        advance_clock(offset < #value and unpack_from(BATCH, value, #value - 9) or mark)
        while offset < #value do
            local timestamp, permits = unpack_from(BATCH, value, offset)
            if timestamp + length > now then
                break
            end
            used, offset = used - permits, offset + 10
        end
        batches = sub(value, offset)
    end
    -- After a backward clock step, shift the batches so that the newest has the timestamp `now`.
    local clock_step = batches ~= "" and unpack_from(BATCH, batches, #batches - 9) - now or 0
    if clock_step > 0 then
        is_changed, batches, used = true, map_batches(batches, function(timestamp, permits)
            return timestamp - clock_step, permits
        end)
    end

    -- A node overestimates the time of a deferred reset by a round trip. A later mark is from before a clock step.
    local is_plausible = known_mark <= now + 2000
    local must_replay = known_mark > mark and known_mark + length > now and (is_plausible or mark == 0)
    local rejection = check_op(op, created_at, mark, must_replay, length, writers)
    if rejection then
        return rejection
    elseif op.action == RESET then
        is_changed, batches, used, writers, mark = true, "", 0, "", now == mark and now + 1 or now
    elseif must_replay then
        is_changed, writers, mark = true, "", known_mark
        batches, used = map_batches(batches, function(timestamp, permits)
            return timestamp, (timestamp >= mark or not is_plausible) and permits or 0
        end)
    end
    local writer, duplicate = open_writer(op, writers, now - 2 * length)
    if not writer then
        return duplicate
    elseif writer.excess > 0 then
        batches, used = refund(batches, writer.excess, writer.time)
    end

    -- New permits must not be merged into a batch that this report appended with an old timestamp.
    local timestamp, is_backdated = now, false
    for offset = writer.batches_offset, writer.refunds_offset - 1, 16 do
        local age, permits = read_item(op, writer, offset, "charged_end", writer.charged)
        permits = min(permits, 4e9 - used)
        if permits > 0 and age < length then
            local max_size = is_backdated and offset + 16 == writer.refunds_offset and 0 or max_batch_size
            batches, timestamp, is_backdated = add_batch(batches, now - age, permits, max_size, length / 50)
            is_changed, used = true, used + permits
        end
    end
    for offset = writer.refunds_offset, #argument, 16 do
        -- `time` is the timestamp of the permits' batch, or their age as a negative number.
        local time, permits = read_item(op, writer, offset, "refunded_end", writer.refunded)
        local charged_at = time > 0 and time or now + time
        if permits > 0 then
            batches, used, permits = refund(batches, permits, charged_at)
        end
        -- Permits this recent cannot have expired. Redis applied them late, or another refund took their batch.
        if permits > 0 and now - charged_at < length / 2 then
            batches, used = refund(batches, permits, now)
        end
    end

    local admitted, cost = count_admitted(op, limit - used), op.cost
    if admitted * cost > 0 then
        batches, timestamp = add_batch(batches, now, admitted * cost, is_backdated and 0 or max_batch_size,
            max_batch_span)
        is_changed, used = true, used + admitted * cost
    end

    local status
    is_changed, status, created_at = get_status(op, created_at, is_changed)
    local reset_ms = used > 0 and get_expiry_ms(batches, length, used - limit + 1) or min(cost, 1) * length
    local wait_ms = used + cost > limit and get_expiry_ms(batches, length, used + cost - limit) or 0
    writers = is_changed and close_writer(op, writer, admitted * cost, timestamp)
    return pack(REPLY, status, created_at, mark, admitted, timestamp, used, reset_ms, wait_ms),
        writers and pack("<I6I4I10I10", created_at, used, mark, #writers) .. writers .. batches, length, mark
end

