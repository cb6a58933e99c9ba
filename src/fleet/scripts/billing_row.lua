-- Brings a row into the state that an operation of billing.lua expects.
--
-- A row is the newest period, then optionally the one before it. A period is HEADER, its writers, the
-- IDs of its credits, and its label. The row's first 24 bytes are also the value of the sum key, which
-- is all that release 0.2 reads and writes. A stored end is 1 ms early, which tells a sum that has a
-- row from one of that release.
-- luacheck: read globals now pack unpack_from sub floor min max, ignore 211/prepare_row
local APPLIED, CREATED, VERSION_MISMATCH, EXPIRED = 0, 1, 2, 4
local NEW_GENERATION, NEW_WRITER, WAS_FOLDED, REMOVED_WRITERS, FIRST_CHANGE = 1, 2, 4, 8, 256
local CREDIT, NOTIFY = 1, 2
local HEADER, HEADER_SIZE, WRITER_SIZE = "<I6I6I6I6I2I6c8I2I4BI2I2B", 52, 26
local MINUTE, NO_TERMS = 60000, string.rep("\0", 8)
-- A record has the number of the 4-hour interval, since the period's creation, of its last change.
-- Nodes refresh their records every 6 hours, so only those of stopped nodes are folded.
local MAX_UNFOLDED_WRITERS, INTERVAL, FOLD_AFTER_INTERVALS = 12, 14400000, 4
local MAX_CREDIT_IDS = 1000

local function create_period(start, stop, template)
    return {
        created_at = max(now, template and template.created_at + 1 or 0), start = start, stop = stop, used = 0,
        mark = 0, tiebreaker = 0, credit = 0, notified = 0, folded_until = 0, writers = "", credit_ids = "",
        terms = template and template.terms or NO_TERMS, label = template and template.label or "",
    }
end

-- Returns the period at `offset` and the offset after it, or nil if there is none.
local function decode_period(row, offset)
    if not row or #row < offset + HEADER_SIZE - 1 then
        return nil
    end
    local period, writer_count, credit_count, label_size = {}
    period.created_at, period.stop, period.used, period.mark, period.tiebreaker, period.credit, period.terms,
        writer_count, period.start, period.notified, period.folded_until, credit_count, label_size, offset =
        unpack_from(HEADER, row, offset)
    local credits_offset = offset + WRITER_SIZE * writer_count
    local label_offset = credits_offset + 6 * credit_count
    period.start, period.stop = period.start * MINUTE, period.stop + 1
    period.writers, period.credit_ids = sub(row, offset, credits_offset - 1), sub(row, credits_offset, label_offset - 1)
    period.label = sub(row, label_offset, label_offset + label_size - 1)
    return label_offset + label_size <= #row + 1 and period or nil, label_offset + label_size
end

local function encode_period(period)
    return period and pack(HEADER, period.created_at, period.stop - 1, period.used, period.mark, period.tiebreaker,
        period.credit, period.terms, #period.writers / WRITER_SIZE, period.start / MINUTE, period.notified,
        period.folded_until, #period.credit_ids / 6, #period.label) .. period.writers .. period.credit_ids
            .. period.label
        or ""
end

local function start_generation(period, mark, tiebreaker)
    period.mark, period.tiebreaker, period.used, period.writers, period.folded_until = mark, tiebreaker, 0, "", 0
end

-- Returns the row's periods, with the changes that release 0.2 has made to `sum`. If the row was
-- evicted, the sum is discarded, because the nodes send their totals again.
local function load_periods(sum, row, op)
    local newest, offset = decode_period(row, 1)
    local previous = newest and decode_period(row, offset)
    if not sum or #sum ~= 24 then
        return newest, previous
    end
    local created_at, stored_end, used, mark = unpack_from("<I6I6I6I6", sum)
    local stop = math.abs(stored_end - op.period_end) <= MINUTE and op.period_end
        or math.ceil(stored_end / MINUTE) * MINUTE
    if not newest and stored_end % MINUTE ~= 0 then
        return nil
    elseif not newest or stop > newest.stop + MINUTE then
        local start = newest and newest.stop or stop - (op.period_end - op.period_start)
        newest, previous = create_period(start, stop, newest), newest
        -- The period is the key's own, so it must not look like one of an unknown anchor.
        newest.terms = newest.terms ~= NO_TERMS and newest.terms or pack("<I6BB", 0, 1, 0)
    end
    if mark ~= newest.mark or created_at ~= newest.created_at then
        start_generation(newest, mark, 0)
    end
    newest.created_at, newest.used = created_at, used
    return newest, previous
end

-- Returns the period that the operation belongs to, the row's two periods, and a status.
local function select_period(newest, previous, op)
    local start, stop = op.period_start, op.period_end
    local is_running = start <= now and now < stop
    local time = is_running and now or (start + stop) / 2
    if newest and is_running and (newest.stop > now + 2 * op.retention
        or string.byte(newest.terms, 7) == 0 and string.byte(op.terms, 7) ~= 0 and now < newest.stop) then
        -- The clock was far ahead, or the period was chosen before the key's anchor was known.
        newest.start, newest.stop = start, stop
    end
    if newest and stop == newest.stop then
        return newest, newest, previous, APPLIED
    elseif previous and stop == previous.stop then
        return previous, newest, previous, APPLIED
    elseif not newest or time >= newest.stop then
        if newest and is_running and start < newest.stop then
            return newest, newest, previous, VERSION_MISMATCH
        end
        local period = create_period(start, stop, newest)
        return period, period, newest, now < start and EXPIRED or CREATED
    elseif is_running or time >= newest.start then
        return newest, newest, previous, APPLIED
    elseif previous and time >= previous.start and time < previous.stop then
        return previous, newest, previous, APPLIED
    end
    local period = create_period(start, stop, newest)
    op.is_read_only = op.is_read_only or previous and time < previous.start
    return period, newest, period, CREATED
end

-- Returns the offset of `id` among the items of `size` bytes in `items`, or nil.
local function find_item(items, id, size)
    local position = string.find(items, id, 1, true)
    while position and position % size ~= 1 do
        position = string.find(items, id, position + 1, true)
    end
    return position
end

-- Removes the records of idle writers. Their usage stays in the period's sum.
local function fold_writers(period)
    local writers = period.writers
    local until_interval = min(floor((now - period.created_at) / INTERVAL) + 1 - FOLD_AFTER_INTERVALS, 254)
    for position = #writers - WRITER_SIZE + 1, 1, -WRITER_SIZE do
        local interval = string.byte(writers, position + WRITER_SIZE - 1)
        if interval <= until_interval then
            writers = sub(writers, 1, position - 1) .. sub(writers, position + WRITER_SIZE)
            period.folded_until = max(period.folded_until, interval)
        end
    end
    period.writers = writers
end

-- Returns a status, the row, the offsets of the period and of the writer, flags, and the row's TTL.
-- There is no writer if the row must not be written.
local function prepare_row(sum, row, argument, offset, op)
    local known_created_at, confirmed, confirmed_interval, folded, folded_interval, is_latest, command, amount,
        credit_id
    op.period_start, op.retention, known_created_at, confirmed, confirmed_interval, folded, folded_interval, is_latest,
        command, amount, credit_id, offset = unpack_from("<dddddddBBdc6", argument, offset)
    local newest, previous = load_periods(sum, row, op)
    local period, status
    period, newest, previous, status = select_period(newest, previous, op)

    local flags, mark, tiebreaker = 0, unpack_from("<I6I2", op.generation)
    local order = mark ~= period.mark and mark - period.mark or tiebreaker - period.tiebreaker
    if status < VERSION_MISMATCH and order < 0 then
        status = VERSION_MISMATCH
    elseif status < VERSION_MISMATCH and order > 0 then
        -- With a new creation time, the sender notifies the other nodes even if this reply is lost.
        period.created_at = max(now, period.created_at + 1)
        flags = NEW_GENERATION + (period.writers == "" and 0 or REMOVED_WRITERS)
        start_generation(period, mark, tiebreaker)
    end
    if status >= VERSION_MISMATCH or op.is_read_only then
        period.created_at = status == CREATED and 0 or period.created_at
        return status, encode_period(period), 1, nil, 0
    end

    -- A field that the node does not know keeps its value, and so does a newer one.
    local function merge(stored, sent, unknown)
        return sent ~= unknown and (is_latest == 1 or stored == unknown) and sent or stored
    end
    local plan, anchor, is_hidden = unpack_from("<I6BB", op.terms)
    local stored_plan, stored_anchor = unpack_from("<I6B", period.terms)
    period.terms = pack("<I6BB", merge(stored_plan, plan, 0), merge(stored_anchor, anchor, 0), is_hidden)
    period.label, period.credit = merge(period.label, sub(argument, offset), ""), max(period.credit, op.credit)
    if command == CREDIT and not find_item(period.credit_ids .. (previous and previous.credit_ids or ""),
        credit_id, 6) then
        period.credit_ids = sub(period.credit_ids .. credit_id, -6 * MAX_CREDIT_IDS)
        period.credit, flags = min(period.credit + amount, 2 ^ 47 - 1), flags + FIRST_CHANGE
    elseif command == NOTIFY then
        flags = flags + FIRST_CHANGE * bit.band(amount, bit.bnot(period.notified)) -- luacheck: read globals bit
        period.notified = bit.bor(period.notified, amount)
    end

    local position = find_item(period.writers, op.id, WRITER_SIZE)
    if not position then
        -- The sum already has this usage if the record was folded, or if release 0.2 has added it.
        local included = known_created_at ~= period.created_at and 0
            or confirmed_interval <= period.folded_until and confirmed or folded_interval <= period.folded_until
                and folded or 0
        flags = flags + NEW_WRITER + (included == confirmed and included > 0 and WAS_FOLDED or 0)
        if #period.writers >= MAX_UNFOLDED_WRITERS * WRITER_SIZE then
            fold_writers(period)
        end
        position = #period.writers + 1
        period.writers = period.writers .. op.id .. pack("<I4I3Bi6I6B", op.fence % 2 ^ 32, 0, 0, included, 0, 0)
    end
    row = encode_period(newest)
    local start = period == newest and 1 or #row + 1
    return status, row .. encode_period(previous), start, start + HEADER_SIZE + position - 1, flags,
        max(newest.stop - now, 0) + op.retention
end

