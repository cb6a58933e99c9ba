-- Reads the keys of a call's operations. KEYS has each operation's key, and then each companion key.
-- After a write, `values[name]` replaces `values[index]` for the call's later operations.
-- luacheck: read globals ARGV KEYS call, ignore 211
local keys, arguments = KEYS, ARGV
local values, replies, op_count = call("MGET", unpack(keys)), { false }, #arguments

-- Redis creates every closure that a call reaches. So the common operations run first, without any,
-- and the script returns if there are no others. `replies[name]` is set once a key has another one.
local is_complete = true

