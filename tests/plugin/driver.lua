-- Runs each line of standard input as Lua, with a stand-in for Slurm's table, and prints its results as JSON.

local function json(value)
    if type(value) == "table" then
        local members = {}
        for key, member in pairs(value) do members[#members + 1] = json(tostring(key)) .. ":" .. json(member) end
        return "{" .. table.concat(members, ",") .. "}"
    elseif type(value) == "string" then
        return '"' .. value:gsub("[^%w ]", function(byte) return ("\\u%04x"):format(byte:byte()) end) .. '"'
    end
    return type(value) == "number" and ("%.17g"):format(value) or value == nil and "null" or tostring(value)
end

slurm = {SUCCESS = 0, ESLURM_ACCESS_DENIED = 2002, ESLURM_INVALID_LICENSES = 2048, logged = {}}

function slurm.log_error(...)
    table.insert(slurm.logged, string.format(...))
end

local function report(...)
    local results = {}
    for index = 1, select("#", ...) do results[index] = json((select(index, ...))) end
    io.write("[", table.concat(results, ","), "]\n")
    io.flush()
end

for line in io.lines() do
    report(assert((rawget(_G, "loadstring") or load)(line))())
end
