-- luacheck: read globals try_call, ignore 211/read_info_field

-- Returns the capture of `pattern` in a section of INFO, or "0" if the command is denied.
local function read_info_field(section, pattern)
    local info = try_call("INFO", section)
    return type(info) == "string" and string.match(info, pattern) or "0"
end

