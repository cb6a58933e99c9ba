-- Logic that the window and the bucket share: the operation's fields, its version check, and the
-- key's writer table. usage/entry/report.rs defines the layout of an argument.
--
-- A writer is one node's ledger entry. Its record has running totals, so a report that is sent again
-- adds only what is new. Each 10 bytes of a record end in four zero bytes.
-- luacheck: read globals PAYLOAD_OFFSET now max_clock_skew pack unpack_from sub floor min max accept_sequence
-- luacheck: ignore 211
local RESET = 2
local APPLIED, CREATED, VERSION_MISMATCH, EXPIRED, DUPLICATE = 0, 1, 2, 4, 5
local REPLY = "<dddddddd"
-- The ID, permits reported, permits refunded, sequence number, `seen`, permits debited, and a time.
local WRITER, WRITER_SIZE = "<c10I10I10I3I7I10I10", 60

local function decode_op(argument)
    local action, is_fence, deadline, cost, count, known_created_at, known_mark, limit, rule_1, rule_2, rule_3,
        id, sequence, since_fence, debited, _, offset =
        unpack_from("<BBdddddddddc10ddds", argument, PAYLOAD_OFFSET)
    return {
        action = action, is_fence = is_fence == 1, is_expired = now > deadline,
        cost = cost, count = count, known_created_at = known_created_at, known_mark = known_mark, limit = limit,
        id = id, sequence = sequence, since_fence = since_fence, debited = debited,
        argument = argument, report_offset = offset <= #argument and offset,
    }, rule_1, rule_2, rule_3
end

-- Keeps time monotonic per key when the nodes' clocks are used and differ.
local function advance_clock(timestamp)
    if timestamp > now and timestamp <= now + max_clock_skew then
        now = timestamp -- luacheck: ignore 121
    end
end

-- Returns a reply if the deadline has passed, or the key was lost or reset since the node's last
-- operation. `must_replay` is true if the node knows a later reset than `mark`. `max_age` is 0 if
-- `mark` is an expiry time, and otherwise the age to report for a mark from before a clock step.
local function check_op(op, created_at, mark, must_replay, max_age, writers)
    local is_lost = op.known_created_at ~= 0 and op.known_created_at ~= created_at
    local is_reset = mark ~= 0 and mark ~= op.known_mark and not must_replay
    if op.is_expired then
        return pack(REPLY, EXPIRED, 0, 0, 0, now, 0, 0, 0)
    elseif op.action ~= RESET and (is_lost or is_reset) then
        local age = max_age > 0 and (mark > now + 1 and max_age or max(0, now - mark)) or 0
        local has_writer = string.find(writers, op.id, 1, true) and 1 or 0
        return pack(REPLY, VERSION_MISMATCH, created_at, must_replay and op.known_mark or mark, has_writer, 0,
            0, age, 0)
    end
end

-- Takes the operation's record out of `writers`. A new writer removes the records whose time is
-- before `expired_before`. Returns the record, or nil and the reply for a duplicate.
--
-- `excess` is the permits debited before a fence that the node did not admit on Redis's reply.
-- `charged` and `refunded` are the totals applied so far. Without a record, the node supplies them.
local function open_writer(op, writers, expired_before)
    local charged_base, refunded_base, charged, refunded, batch_count, offset = 0, 0, 0, 0, 0, #op.argument + 1
    if op.report_offset then
        charged_base, refunded_base, charged, refunded, batch_count, offset =
            unpack_from("<ddddd", op.argument, op.report_offset)
    end
    local sequence, seen, debited, time, distance, _ = op.sequence, 0, op.debited, 0, op.since_fence, nil
    local position = op.since_fence > 0 and string.find(writers, op.id, 1, true)
    if position then
        _, charged, refunded, sequence, seen, debited, time = unpack_from(WRITER, writers, position)
        distance = (op.sequence - sequence + 2 ^ 23) % 2 ^ 24 - 2 ^ 23
        writers = sub(writers, 1, position - 1) .. sub(writers, position + WRITER_SIZE)
    elseif op.since_fence > 0 then
        for start = #writers - WRITER_SIZE + 1, 1, -WRITER_SIZE do
            if unpack_from("<I6", writers, start + 50) < expired_before then
                writers = sub(writers, 1, start - 1) .. sub(writers, start + WRITER_SIZE)
            end
        end
    end
    seen = accept_sequence(distance, seen, op.since_fence)
    if not seen then
        return nil, pack(REPLY, DUPLICATE, 0, 0, 0, -distance, 0, 0, 0)
    end
    local excess = distance >= op.since_fence and max(0, debited - op.debited) or 0
    return {
        others = writers, sequence = distance > 0 and op.sequence or sequence, seen = seen,
        debited = max(debited - excess, op.debited), excess = excess, time = time,
        charged = charged, refunded = refunded, charged_end = charged_base, refunded_end = refunded_base,
        batches_offset = offset, refunds_offset = offset + 16 * batch_count,
    }
end

-- Reads the item of a report at `offset`, and advances the position `writer[cursor]`. Returns its
-- time, and its permits that lie above the applied `total`.
local function read_item(op, writer, offset, cursor, total)
    local time, permits = unpack_from("<dd", op.argument, offset)
    writer[cursor] = writer[cursor] + permits
    return time, min(permits, writer[cursor] - total)
end

-- Returns the writer table after the operation. `time` is stored unless an earlier debit is unconfirmed.
local function close_writer(op, writer, debited, time)
    if op.since_fence == 0 then
        return writer.others
    end
    return writer.others .. pack(WRITER, op.id, max(writer.charged, writer.charged_end),
        max(writer.refunded, writer.refunded_end), writer.sequence, writer.seen, writer.debited + debited,
        debited == 0 and writer.debited > op.debited and writer.time or time)
end

-- Returns how many of the operation's requests fit into `free_permits`.
local function count_admitted(op, free_permits)
    return op.count * op.cost <= free_permits and op.count or free_permits > 0 and floor(free_permits / op.cost) or 0
end

-- Returns whether the key must be written, the reply's status, and the key's creation time.
local function get_status(op, created_at, is_changed)
    is_changed = is_changed or op.since_fence > 0 and (created_at ~= 0 or op.is_fence)
    return is_changed, created_at == 0 and CREATED or APPLIED, created_at == 0 and is_changed and now or created_at
end

