-- The leaky bucket. A value is the creation time, the update time and the level. After a reset, a
-- mark follows: the time until which the key must not expire. The companion key holds the creation
-- time and the writer table. A writer's time is when its last debit has leaked.
-- luacheck: read globals now pack unpack_from sub floor min max RESET REPLY decode_op advance_clock check_op
-- luacheck: read globals open_writer read_item close_writer count_admitted get_status, ignore 211/apply_op
local function apply_op(argument, value, companion)
    -- The level of one permit, and the milliseconds in which a level of 1 leaks at 1 permit a day.
    local UNIT, MILLIS_PER_LEVEL = 60000, 1440
    -- A report adds at most `max_reported` permits, and none above `ceiling`.
    local op, daily_rate, max_reported, ceiling = decode_op(argument)
    local created_at, mark, level, writers, is_changed = 0, 0, 0, "", false
    if value and (#value == 18 or #value == 24) then
        local updated_at
        created_at, updated_at, level = unpack_from("<I6I6I6", value)
        advance_clock(updated_at)
        -- After a backward clock step, the level leaks from `now`.
        is_changed = updated_at > now
        level = max(0, level - floor(max(0, now - updated_at) * daily_rate / MILLIS_PER_LEVEL))
        mark = #value == 24 and unpack_from("<I6", value, 19) or 0
        mark = mark > now and mark or 0
        if companion and #companion % 60 == 6 and unpack_from("<I6", companion) == created_at then
            writers = sub(companion, 7)
        end
    end

    local must_replay = op.known_mark > mark and op.known_mark > now
    local rejection = check_op(op, created_at, mark, must_replay, 0, writers)
    if rejection then
        return rejection
    elseif op.action == RESET then
        -- The ledgers of other nodes keep the old level for this long.
        local drain_ms = floor(max(level, op.limit * UNIT) * MILLIS_PER_LEVEL / daily_rate) + 2000
        is_changed, level, writers, mark = true, 0, "", max(now + min(drain_ms, 1e13), mark + 1, op.known_mark + 1)
    elseif must_replay then
        is_changed, level, writers, mark = true, 0, "", op.known_mark
    end
    local writer, duplicate = open_writer(op, writers, now - 2000)
    if not writer then
        return duplicate
    end

    -- Permits leak in FIFO order, so a refund is at most what leaks until `drained_at`. Without
    -- the margin, clock errors would leave a fraction that refuses a request for the whole burst.
    local function refund(permits, drained_at)
        local unleaked = floor((drained_at - now) * 1.001 * daily_rate / MILLIS_PER_LEVEL)
        level = level - max(0, min(permits * UNIT, unleaked, level))
    end
    local old_level = level
    refund(writer.excess, writer.time)
    local max_level = max(level, min(ceiling * UNIT, 2e14))
    if writer.batches_offset < writer.refunds_offset then
        local _, permits = read_item(op, writer, writer.batches_offset, "charged_end", writer.charged)
        level = level + max(0, min(permits, max_reported)) * UNIT
    end
    for offset = writer.refunds_offset, #argument, 16 do
        local time, permits = read_item(op, writer, offset, "refunded_end", writer.refunded)
        refund(permits, time > 0 and time or now - time)
    end
    -- The refunds may be of the reported permits, so the ceiling applies to their difference.
    level = min(level, max_level)
    local admitted = count_admitted(op, floor(op.limit - level / UNIT))
    level = level + admitted * op.cost * UNIT

    -- The leak is rounded down, so a value whose level has not changed keeps its update time.
    local is_kept, status = not is_changed and level == old_level and created_at ~= 0
    is_changed, status, created_at = get_status(op, created_at, is_changed or level > old_level)
    local reply = pack(REPLY, status, created_at, mark, admitted, 0, level, 0, 0)
    if not is_changed then
        return reply
    end
    local drain_ms = min(math.ceil(level * MILLIS_PER_LEVEL / daily_rate), 1e13)
    return reply, is_kept and value or pack("<I6I6I6", created_at, now, level) .. (mark > 0 and pack("<I6",
        mark) or ""),
        max((floor(drain_ms / 1000) + 2) * 1000, mark - now), mark,
        pack("<I6", created_at) .. close_writer(op, writer, admitted * op.cost, now + drain_ms)
end

