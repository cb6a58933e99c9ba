-- The Lua API for origin_limit zones. The FFI declarations mirror src/nginx/http/lua*.rs.

local ffi = require "ffi"
local base = require "resty.core.base"
local semaphore = require "ngx.semaphore"

local C = ffi.C
local SUBSYSTEM = ngx.config.subsystem
-- In the stream subsystem get_request returns a session, which must not be passed as an HTTP
-- request.
local get_request = SUBSYSTEM == "http" and base.get_request or function() return nil end
local type, tostring, floor = type, tostring, math.floor

-- With lua_code_cache off this file is loaded repeatedly, and ffi.cdef rejects a duplicate type.
if not pcall(ffi.typeof, "origin_limit_call_t") then
    ffi.cdef [[
        typedef struct {
            int verb, zone;
            uint32_t burst;
            double cost;
            void *request;
        } origin_limit_arguments_t;

        typedef struct {
            int state, source;
            double limit, remaining, reset, delay;
            void *post, *semaphore;
        } origin_limit_call_t;

        int origin_limit_find(const char *name, size_t length);
        origin_limit_call_t *origin_limit_call(const origin_limit_arguments_t *arguments,
            const char *key, size_t key_length, const char *plan, size_t plan_length);
        void origin_limit_resume(origin_limit_call_t *call, void *request);
        void origin_limit_free(origin_limit_call_t *call);
        double origin_limit_ban(int zone, void *request, const char *key, size_t key_length, double seconds);
    ]]
end

if not pcall(function() return C.origin_limit_find end) then
    error("resty.origin_limit needs \"load_module modules/ngx_http_origin_limit_module.so;\"", 2)
end

local INCOMING, PEEK, RESET, CHARGE = 0, 1, 2, 3
local FAILED, SKIPPED, ALLOWED, WAITING = 0, 1, 2, 4
local UNKNOWN_ZONE = -1
local BANDWIDTH_ZONE = -3
local SOURCES = { [0] = "local", "redis", "fallback" }
local MAX_UINT32 = 2 ^ 32 - 1
local MAX_BAN_SECONDS = 366 * 86400
local REMOVE_BAN, QUERY_BAN = 0, -1
local YIELDABLE_PHASES = {
    server_rewrite = true, rewrite = true, access = true, precontent = true, content = true,
    preread = true, timer = true, ssl_client_hello = true, ssl_cert = true, ssl_session_fetch = true,
}

---@class origin_limit.Options
---@field quota? integer|string the key's plan
---@field burst? integer for a rate= zone

local arguments = ffi.new("origin_limit_arguments_t")

---@type table<string, integer>
local zone_handles = {}

---@param zone string
---@return integer? handle
---@return string? err
local function find_zone_handle(zone)
    if type(zone) ~= "string" then
        return nil, "zone must be a string"
    end
    local handle = C.origin_limit_find(zone, #zone)
    if handle == UNKNOWN_ZONE then
        return nil, "unknown zone \"" .. zone .. "\""
    elseif handle == BANDWIDTH_ZONE then
        return nil, "zone \"" .. zone .. "\" has bandwidth=, which Lua cannot use"
    elseif handle < 0 then
        return nil, "zones are not available in init_by_lua"
    end
    zone_handles[zone] = handle
    return handle
end

---@param value any
---@return boolean
local function is_uint32(value)
    return type(value) == "number" and value >= 0 and value <= MAX_UINT32 and floor(value) == value
end

-- Returns multiple values, because allocating a table would cost as much as the decision.
---@param call ffi.cdata*
---@return any ... the return values of incoming
local function unpack_result(call)
    local state = call.state
    if state == SKIPPED then
        return true, nil, nil, nil, 0
    elseif state == FAILED then
        return nil, "internal error"
    end
    local reset = call.reset
    return state == ALLOWED, call.remaining, reset >= 0 and reset or nil, call.limit, call.delay, SOURCES[call.source]
end

-- Yields until Redis or the fallback has decided `call`.
---@param call ffi.cdata*
---@return any ... the return values of incoming
local function await_result(call)
    local completion, err
    -- The finalizer frees `call`. Its upvalue keeps the semaphore alive until then, even if this
    -- coroutine is killed.
    ffi.gc(call, function(collected_call)
        C.origin_limit_free(collected_call)
        completion = nil
    end)
    completion, err = semaphore.new()
    if not completion then
        return nil, err
    end
    call.post = ffi.cast("void *", C["ngx_" .. SUBSYSTEM .. "_lua_ffi_sema_post"])
    call.semaphore = completion.sem
    while call.state == WAITING do
        local ok, wait_err = completion:wait(120)
        if not ok then
            return nil, wait_err
        end
        C.origin_limit_resume(call, get_request())
    end
    return unpack_result(call)
end

---@param zone string
---@param key string|number
---@return integer? handle
---@return string key_text or the error message if handle is nil
local function resolve_zone_and_key(zone, key)
    local handle = zone_handles[zone]
    if not handle then
        local err
        handle, err = find_zone_handle(zone)
        if not handle then
            return nil, err
        end
    end
    if type(key) == "number" then
        -- tostring keeps 14 digits, so adjacent integer IDs would map to the same key.
        key = floor(key) == key and ("%.0f"):format(key) or tostring(key)
    elseif type(key) ~= "string" then
        return nil, "key must be a string or a number"
    end
    return handle, key
end

---@param operation integer
---@param zone string
---@param key string|number
---@param cost number
---@param options? origin_limit.Options
---@return any ... the return values of incoming
local function call_zone(operation, zone, key, cost, options)
    local handle, key_text = resolve_zone_and_key(zone, key)
    if not handle then
        return nil, key_text
    end
    if type(cost) ~= "number" or cost ~= cost or cost < 0 then
        return nil, "cost must be a number from 0"
    end
    local burst, plan = 0, nil
    if options ~= nil then
        if type(options) ~= "table" then
            return nil, "options must be a table"
        end
        burst, plan = options.burst or 0, options.quota and tostring(options.quota) or nil
        if not is_uint32(burst) then
            return nil, "burst must be a whole number from 0"
        end
    end
    if handle % 2 == 1 and operation ~= CHARGE and not YIELDABLE_PHASES[ngx.get_phase()] then
        return nil, "a zone in Redis cannot be used in the " .. ngx.get_phase() .. " phase"
    end

    local request = get_request()
    if handle % 4 >= 2 then
        if operation == RESET then
            return nil, "slots cannot be reset: each is freed when its request ends"
        elseif operation == CHARGE then
            return nil, "slots cannot be charged: use incoming"
        elseif request == nil then
            return nil, "a concurrency zone needs an HTTP request or timer to hold its slot"
        end
    end

    arguments.verb, arguments.zone, arguments.request = operation, floor(handle / 8), request
    arguments.cost, arguments.burst = cost, burst
    local call = C.origin_limit_call(arguments, key_text, #key_text, plan, plan and #plan or 0)
    if call.state == WAITING then
        return await_result(call)
    end
    return unpack_result(call)
end

local _M = { _VERSION = "0.3.0" }

-- Decides a request, and charges `cost` to `key` if it is allowed.
---@param zone string
---@param key string|number
---@param cost? number
---@param options? origin_limit.Options
---@return boolean? allowed
---@return integer|string|nil remaining or the error message if allowed is nil
---@return integer? reset
---@return integer? limit
---@return number? delay
---@return string? source
function _M.incoming(zone, key, cost, options)
    return call_zone(INCOMING, zone, key, cost or 1, options)
end

-- Returns the same values as `incoming`, without charging `key`.
---@param zone string
---@param key string|number
---@param cost? number
---@param options? origin_limit.Options
---@return boolean? allowed
---@return integer|string|nil remaining or the error message if allowed is nil
---@return integer? reset
---@return integer? limit
---@return number? delay
---@return string? source
function _M.peek(zone, key, cost, options)
    return call_zone(PEEK, zone, key, cost or 1, options)
end

-- Adds `amount` to the usage of `key`, even beyond the limit. Never yields.
---@param zone string
---@param key string|number
---@param amount number
---@param options? origin_limit.Options
---@return true? ok
---@return string? err
function _M.charge(zone, key, amount, options)
    local ok, err = call_zone(CHARGE, zone, key, amount, options)
    return ok, err
end

-- Clears the usage of `key`.
---@param zone string
---@param key string|number
---@return true? ok
---@return string? err
function _M.reset(zone, key)
    local allowed, err, _, _, _, source = call_zone(RESET, zone, key, 0)
    if allowed == nil then
        return nil, err
    elseif source == "fallback" then
        return nil, "Redis did not answer, so only this node was reset"
    end
    return true
end

---@param zone string
---@param key string|number
---@param seconds number the ban's duration, REMOVE_BAN or QUERY_BAN
---@return integer? remaining_seconds the ban's remaining time after the update
---@return string? err
local function update_ban(zone, key, seconds)
    local handle, key_text = resolve_zone_and_key(zone, key)
    if not handle then
        return nil, key_text
    elseif key_text == "" and seconds > 0 then
        return nil, "an empty key cannot be banned"
    end
    local remaining_seconds = C.origin_limit_ban(floor(handle / 8), get_request(), key_text, #key_text, seconds)
    if remaining_seconds < 0 then
        return nil, "the zone has no room for more bans"
    end
    return remaining_seconds
end

-- Bans `key` for `seconds`. Never yields.
---@param zone string
---@param key string|number
---@param seconds number
---@return true? ok
---@return string? err
function _M.ban(zone, key, seconds)
    if type(seconds) ~= "number" or seconds ~= seconds or seconds <= 0 or seconds > MAX_BAN_SECONDS then
        return nil, "seconds must be above 0, and at most 366 days"
    end
    local remaining_seconds, err = update_ban(zone, key, seconds)
    return remaining_seconds and true, err
end

-- Returns the remaining seconds of the ban on `key`, or false if it is not banned. Never yields.
---@param zone string
---@param key string|number
---@return integer|false|nil seconds
---@return string? err
function _M.banned(zone, key)
    local remaining_seconds, err = update_ban(zone, key, QUERY_BAN)
    return remaining_seconds and remaining_seconds > 0 and remaining_seconds, err
end

-- Removes the ban on `key`, and clears its usage.
---@param zone string
---@param key string|number
---@return true? ok
---@return string? err
function _M.unban(zone, key)
    local handle, key_text = resolve_zone_and_key(zone, key)
    if not handle then
        return nil, key_text
    end
    -- Reset before unbanning, or the old usage could trigger a new ban. A concurrency zone has no
    -- usage to reset, and that of a billing zone is invoiced.
    local ok, err = true, nil
    if handle % 8 < 2 then
        ok, err = _M.reset(zone, key)
    end
    update_ban(zone, key, REMOVE_BAN)
    return ok, err
end

return _M
