-- Times the plugin's own client against each socket in turn, so that all of them meet the same machine.
-- Usage: lua5.1 submit_calls.lua SHIM JOBS.lua SOCKET...   Prints a line for each job: the seconds for each socket.
local shim = package.loadlib(arg[1], "luaopen_hpcpower_shim")()
local clients = {}
for index = 3, #arg do clients[#clients + 1] = shim.client(arg[index], 5000) end

for _, job in ipairs(dofile(arg[2])) do
    local seconds = {}
    for index, client in ipairs(clients) do
        local began_s = shim.monotonic_s()
        assert(client:annotate(job))
        seconds[index] = shim.monotonic_s() - began_s
    end
    print(table.concat(seconds, " "))
end
