-- Applies each operation of a writer at most once, in any order. usage/writer.rs numbers them.
-- luacheck: ignore 211/accept_sequence

-- `distance` is the operation's sequence number minus the highest one stored, and bit i of `seen`
-- stands for the number i + 1 below that. `since_fence` is the operation's distance from its
-- writer's last fence. Returns the new `seen`, or nil for a duplicate or a fenced operation.
local function accept_sequence(distance, seen, since_fence)
    if distance >= since_fence then
        return since_fence > 24 and 0 or 2 ^ 24 - 2 ^ (since_fence - 1)
    elseif distance > 0 then
        return distance > 24 and 0 or (seen * 2 + 1) * 2 ^ (distance - 1) % 2 ^ 24
    end
    local bit = 2 ^ (-distance - 1)
    return distance < 0 and distance >= -24 and seen % (2 * bit) < bit and seen + bit or nil
end

