-- A job as Slurm shows it to Lua, turned into the fields of Submission in submit.proto.

local MAX_TEXT_BYTES = 16 * 1024
local NO_VAL, NO_VAL16 = 4294967294, 65534
local ceil, max, min = math.ceil, math.max, math.min

-- 0 for Slurm's "unset" and "unlimited".
local function count(value, unset)
    return type(value) == "number" and value > 0 and value < (unset or NO_VAL) and value or 0
end

local function text_or_nil(value)
    return value ~= "" and value or nil
end

-- Slurm checks a field's length only after this script has run.
local function bounded(text)
    return (text or ""):sub(1, MAX_TEXT_BYTES)
end

-- gres:gpu:a100:2 (22.05), gres/gpu:2 and gres/gpu:a100=2 (later), gpu (one). A type may start with a digit.
local function gpus_in(tres)
    local total = 0
    for item in bounded(tres):gmatch("[^,;]+") do
        local name, rest = item:gsub("^gres[:/]", ""):match("^([^:=]*)(.*)")
        if name == "gpu" then
            local digits, kilo = rest:match("[:=](%d+)([kK]?)$")
            total = total + min(tonumber(digits or 1), NO_VAL) * ((kilo or "") ~= "" and 1024 or 1)
        end
    end
    return total
end

-- The size of a list such as n[1-4,7],gpu1.
local function hosts_in(list)
    local total = 0
    list = bounded(list):gsub("%[[%d,-]*%]", function(ranges) return (ranges:gsub(",", "+")) end)
    for host in list:gmatch("[^,%s]+") do
        local hosts = 1
        for ranges in host:gmatch("%[[%d,+-]*%]") do
            local size = 0.0
            for first, last in ranges:gmatch("(%d+)%-?(%d*)") do
                size = size + (tonumber(last) or tonumber(first)) - tonumber(first) + 1
            end
            hosts = hosts * size
        end
        total = total + hosts
    end
    return count(total)
end

local function command_of(job)
    local script, argv = job.script, job.argv
    if not script and argv and argv[0] then script = table.concat(argv, " ", 0, #argv) end
    return script and bounded(script)
end

local function gpus_of(request, nodes)
    local per_node = max(request.gpus_per_node, request.gpus_per_socket * max(request.sockets_per_node, 1))
    return max(request.gpus_per_job, per_node * nodes, request.gpus_per_task * request.tasks)
end

local function request_of(job)
    local default_account = job.default_account
    local request = {
        user = job.user_name or string.format("%.0f", job.user_id),
        account = text_or_nil(job.account) or default_account,
        partition = text_or_nil(bounded(job.partition)),
        -- An association without a default QoS gets "normal".
        qos = text_or_nil(job.qos) or job.default_qos or (default_account and "normal"),
        name = job.name,
        script = command_of(job),
        min_nodes = max(count(job.min_nodes), hosts_in(job.req_nodes)),
        max_nodes = count(job.max_nodes),
        tasks = count(job.num_tasks),
        tasks_per_node = count(job.ntasks_per_node, NO_VAL16),
        cpus_per_task = count(job.cpus_per_task, NO_VAL16),
        min_cpus = count(job.min_cpus),
        gpus_per_job = gpus_in(job.tres_per_job),
        gpus_per_node = gpus_in(job.tres_per_node),
        gpus_per_task = gpus_in(job.tres_per_task),
        gpus_per_socket = gpus_in(job.tres_per_socket),
        sockets_per_node = count(job.sockets_per_node, NO_VAL16),
        mem_per_node_mb = count(job.min_mem_per_node),
        mem_per_cpu_mb = count(job.min_mem_per_cpu),
        time_limit_s = count(job.time_limit) * 60,
        exclusive = job.shared == 0,
    }
    if request.max_nodes > 0 then request.max_nodes = max(request.max_nodes, request.min_nodes) end
    -- --ntasks-per-gpu and --cpus-per-gpu state one count through another.
    local gpus, tasks_per_gpu = gpus_of(request, max(request.min_nodes, 1)), count(job.ntasks_per_tres, NO_VAL16)
    if tasks_per_gpu > 0 and gpus == 0 then
        gpus = ceil(max(request.tasks, 1) / tasks_per_gpu)
        request.gpus_per_job = gpus
    elseif tasks_per_gpu > 0 then
        request.tasks = max(request.tasks, gpus * tasks_per_gpu)
    end
    request.min_cpus = max(request.min_cpus, gpus * gpus_in(job.cpus_per_tres))
    return request
end

local SIZE_FIELDS = {
    "partition", "req_nodes", "min_nodes", "max_nodes", "num_tasks", "ntasks_per_node", "min_cpus", "pn_min_cpus",
    "cpus_per_task", "cpus_per_tres", "sockets_per_node", "shared",
    "tres_per_job", "tres_per_node", "tres_per_task", "tres_per_socket",
}
local SHORT_FIELDS = {
    ntasks_per_node = true, ntasks_per_tres = true, pn_min_cpus = true, cpus_per_task = true, sockets_per_node = true,
    shared = true,
}

local function changes(update, key)
    local value = update[key]
    return value ~= nil and value ~= (SHORT_FIELDS[key] and NO_VAL16 or NO_VAL)
end

local function resizes(update)
    for _, key in ipairs(SIZE_FIELDS) do
        if changes(update, key) then return true end
    end
    return false
end

local function after_update(job, update)
    return request_of(setmetatable({}, {__index = function(_, key)
        if changes(update, key) then return update[key] end
        return job[key]
    end}))
end

-- Whether the job asks for a type of GPU or another generic resource, neither of which a Submission carries.
local function names_gres(job)
    for _, key in ipairs {"tres_per_job", "tres_per_node", "tres_per_task", "tres_per_socket"} do
        for item in bounded(job[key]):gmatch("[^,;]+") do
            local name = item:gsub("^gres[:/]", ""):match("^([^:=]*)[:=]?%d*$")
            if name ~= "gpu" and name ~= "cpu" then return true end
        end
    end
    return false
end

-- From 0 in a heterogeneous job; nil in another one's submission.
local function component(job)
    return job.het_job_offset ~= NO_VAL and job.het_job_offset or nil
end

return {of = request_of, resizes = resizes, after_update = after_update, names_gres = names_gres, component = component}
