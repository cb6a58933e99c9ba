-- The start of every script. A script's files are concatenated, and share their locals.
-- luacheck: read globals ARGV redis struct, ignore 211 231
local call, try_call, pack, unpack_from, sub = redis.call, redis.pcall, struct.pack, struct.unpack, string.sub
local floor, min, max = math.floor, math.min, math.max

-- Every argument is the node's Unix time in milliseconds, then a payload at this offset.
local PAYLOAD_OFFSET = 9

-- If TIME is denied, `now` is the calling node's time. A stored timestamp up to `max_clock_skew`
-- ahead of `now` then comes from a faster clock, and does not indicate a backward step.
local time, now, max_clock_skew = try_call("TIME"), 0, 0
if time.err then
    now, max_clock_skew = unpack_from("<d", ARGV[1]), 60000
else
    now = time[1] * 1000 + floor(time[2] / 1000)
end

