-- Calls `handle_op` for each of KEYS. A reply frame is a length, `is_out_of_memory` and a payload.
-- luacheck: read globals ARGV KEYS pack is_out_of_memory handle_op
local frames = {}
for index = 1, #KEYS do
    local payload = handle_op(KEYS[index], ARGV[index])
    frames[index] = pack("<I4B", #payload, is_out_of_memory and 1 or 0) .. payload
end
return table.concat(frames)
