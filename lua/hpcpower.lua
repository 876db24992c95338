-- hpcpower's job_submit plugin, for Lua 5.1 to 5.4: notes a job's predicted power and reserves it as a licence.
-- It runs inside slurmctld, under its locks, and is never the reason that a job is rejected.

local DEFAULTS = {
    socket = "/run/hpcpower/submit.sock",
    policy = "/var/lib/hpcpower/plugin.policy",
    module_folder = "/usr/lib/hpcpower",
    deadline_ms = 20,
}
local HOLDER_NAME = "hpcpower-holder"
local NOTE = "hpcpower%[[%w=_ .]+%]"
local MAX_NOTE_BYTES = 200
local MAX_FIELD_BYTES = 1024 -- Slurm rejects a job whose comment or licence list is longer
local MAX_SCRIPT_BYTES = 16 * 1024
local MAX_POLICY_BYTES = 1024 * 1024
local MAX_LICENCES = 2147483647
local NO_VAL, NO_VAL16 = 4294967294, 65534
local QUIET_S = 60
local ceil, floor, max, min = math.ceil, math.floor, math.max, math.min

local logged_at = {}

-- One line a minute for each subject.
local function log(subject, detail)
    local now = os.time()
    if logged_at[subject] and math.abs(now - logged_at[subject]) < QUIET_S then return end
    logged_at[subject] = now
    pcall(function()
        slurm.log_error("%s", ("hpcpower: " .. subject .. ": " .. tostring(detail)):gsub("%c", " "):sub(1, 400))
    end)
end

---- The policy file ----

local ANNOTATE_ONLY = {field = "admin_comment", limit_w = 0, trusted = {[0] = true}, partitions = {}}

local function amount(text, key)
    local number = text and text:match("^%d+%.?%d*$") and tonumber(text)
    return number and number <= MAX_LICENCES and number or error("bad or missing " .. key, 0)
end

local function flag(text, key)
    if text ~= "0" and text ~= "1" then error("bad or missing " .. key, 0) end
    return text == "1"
end

local function parse_partition(line)
    local words = {}
    for key, value in line:gmatch("([%w_]+)=(%S*)") do words[key] = value end
    local partition = {enforce = flag(words.enforce, "enforce")}
    for _, key in ipairs {"node_w", "cpus", "gpus", "nodes"} do partition[key] = amount(words[key], key) end
    return words.partition, partition
end

local function parse_policy(text)
    if #text > MAX_POLICY_BYTES then error("larger than 1 MiB", 0) end
    local values, policy = {}, {trusted = {}, partitions = {}}
    for line in text:gmatch("%S[^\r\n]*") do
        local key, value = line:match("^([%w_]+)=(%S*)")
        if key == "partition" then
            local name, partition = parse_partition(line)
            policy.partitions[name] = partition
        elseif key then
            values[key] = value
        elseif line:sub(1, 1) ~= "#" then
            error("a line is not key=value", 0)
        end
    end
    if values.version ~= "1" then error("not version 1", 0) end
    if values.field ~= "admin_comment" and values.field ~= "comment" then error("bad or missing field", 0) end
    policy.field, policy.licence = values.field, values.licence
    policy.limit_w = floor(amount(values.limit_w, "limit_w"))
    policy.het_components = flag(values.het_components or "0", "het_components")
    if policy.limit_w > 0 and not (policy.licence or ""):match("^[%w_.@-]+$") then error("bad or missing licence", 0) end
    for uid in (values.trusted_uids or "0"):gmatch("[^,]+") do
        policy.trusted[tonumber(uid:match("^%d+$") or error("bad trusted_uids", 0))] = true
    end
    return policy
end

-- Reading the file costs microseconds, so a lower clamp is in force for the very next job.
local function policy_reader(path)
    local policy, parsed_text = ANNOTATE_ONLY, nil
    return function()
        local file, why, errno = io.open(path, "rb")
        if not file then
            if errno == 2 then policy, parsed_text = ANNOTATE_ONLY, nil else log("cannot read the policy", why) end
            return policy
        end
        local size = file:seek("end") or 0
        file:seek("set")
        local text = file:read(min(size, MAX_POLICY_BYTES + 1)) or ""
        file:close()
        if text ~= parsed_text then
            local ok, result = pcall(parse_policy, text)
            if ok then policy, parsed_text = result, text else log("ignoring damaged " .. path, result) end
        end
        return policy
    end
end

---- The request ----

-- 0 for Slurm's "unset" and "unlimited".
local function count(value, unset)
    return type(value) == "number" and value > 0 and value < (unset or NO_VAL) and value or 0
end

local function text_or_nil(value)
    return value ~= "" and value or nil
end

-- gres:gpu:a100:2 (22.05), gres/gpu:2 and gres/gpu:a100=2 (later), gpu (one). A type may start with a digit.
local function gpus_in(tres)
    local total = 0
    for item in (tres or ""):gmatch("[^,;]+") do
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
    for host in (list or ""):gsub("%b[]", function(ranges) return (ranges:gsub(",", "+")) end):gmatch("[^,%s]+") do
        local hosts = 1
        for ranges in host:gmatch("%b[]") do
            local size = 0.0
            for first, last in ranges:gmatch("(%d+)%-?(%d*)") do size = size + (tonumber(last) or first) - first + 1 end
            hosts = hosts * size
        end
        total = total + hosts
    end
    return count(total)
end

local function command_of(job)
    local script, argv = job.script, job.argv
    if not script and argv and argv[0] then script = table.concat(argv, " ", 0, #argv) end
    return script and script:sub(1, MAX_SCRIPT_BYTES)
end

local function gpus_of(request, nodes)
    local per_node = max(request.gpus_per_node, request.gpus_per_socket * max(request.sockets_per_node, 1))
    return max(request.gpus_per_job, per_node * nodes, request.gpus_per_task * request.tasks)
end

-- The fields of Submission in submit.proto.
local function request_of(job)
    local default_account = job.default_account
    local request = {
        user = job.user_name or string.format("%.0f", job.user_id),
        account = text_or_nil(job.account) or default_account,
        partition = text_or_nil(job.partition),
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

-- What an update can change about a job's size, each with the value that means "no change".
local SIZE_FIELDS = {
    min_nodes = NO_VAL, max_nodes = NO_VAL, num_tasks = NO_VAL, min_cpus = NO_VAL, pn_min_cpus = NO_VAL16,
    cpus_per_task = NO_VAL16, ntasks_per_node = NO_VAL16, sockets_per_node = NO_VAL16, shared = NO_VAL16,
    partition = false, req_nodes = false, cpus_per_tres = false,
    tres_per_job = false, tres_per_node = false, tres_per_task = false, tres_per_socket = false,
}

local function changes(update, key)
    local value = update[key]
    return value ~= nil and value ~= SIZE_FIELDS[key] and value ~= NO_VAL and value ~= NO_VAL16
end

local function resizes(update)
    for key in pairs(SIZE_FIELDS) do
        if changes(update, key) then return true end
    end
    return false
end

local function after_update(job, update)
    return setmetatable({}, {__index = function(_, key)
        if changes(update, key) then return update[key] end
        return job[key]
    end})
end

---- The reservation ----

-- A job that Slurm scatters over shared nodes draws no more than the same job packed, unless each node brings it GPUs.
local function most_nodes(request, partition)
    local tasks, nodes = max(request.tasks, 1), request.max_nodes
    if nodes > 0 then
        if request.tasks > 0 then nodes = min(nodes, tasks) end
    else
        local per_node = request.tasks_per_node
        if per_node == 0 then
            per_node = floor(partition.cpus / max(request.cpus_per_task, 1))
            if request.gpus_per_task > 0 then per_node = min(per_node, floor(partition.gpus / request.gpus_per_task)) end
            if request.gpus_per_node + request.gpus_per_socket > 0 then per_node = 1 end
        end
        nodes = max(ceil(tasks / max(per_node, 1)), ceil(request.gpus_per_job / max(partition.gpus, 1)))
        if partition.cpus > 0 then nodes = max(nodes, ceil(request.min_cpus / partition.cpus)) end
    end
    nodes = max(nodes, request.min_nodes, 1)
    return partition.nodes > 0 and min(nodes, partition.nodes) or nodes
end

local function default_partition(part_list)
    for name, partition in pairs(part_list) do
        if partition.flag_default == 1 then return name end
    end
    return "*"
end

-- The watts to reserve without an answer; nil if none of the job's partitions enforces the budget.
local function fallback_w(policy, request, part_list)
    local watts
    for name in (request.partition or default_partition(part_list)):gmatch("[^,]+") do
        local partition = policy.partitions[name] or policy.partitions["*"]
        if partition and partition.enforce then
            watts = max(watts or 1, ceil(partition.node_w * most_nodes(request, partition)))
        end
    end
    return watts
end

-- The other licences of a list, and its count of ours.
local function split_licences(list, ours)
    local others, watts = {}, 0
    for entry in (list or ""):gmatch("[^,;]+") do
        if entry:match("^[^:=]*") == ours then
            watts = watts + (tonumber(entry:match("[:=]%+?(%d+)$") or 1))
        else
            others[#others + 1] = entry
        end
    end
    return table.concat(others, ","), watts
end

local function join_licences(others, ours, watts)
    if watts < 1 then return others end
    return string.format("%s%s%s:%.0f", others, others == "" and "" or ",", ours, watts)
end

-- Slurm refuses a list that mixes a|b with anything else.
local function has_alternatives(list)
    return (list or ""):find("|", 1, true) ~= nil
end

local function write_note(job, field, note)
    local old = job[field] or ""
    if #old > MAX_FIELD_BYTES then return end
    local new = old:gsub(" ?" .. NOTE, "")
    if note and #new + 1 + #note <= MAX_FIELD_BYTES then new = new == "" and note or new .. " " .. note end
    if new ~= old then job[field] = new end
end

---- The daemon ----

local function plausible(answer)
    return #answer.note <= MAX_NOTE_BYTES and answer.note:match("^" .. NOTE .. "$") and answer.reserve_w >= 1
        and 0 < answer.min_node_w and answer.min_node_w <= answer.avg_node_w
        and answer.avg_node_w <= answer.max_node_w and answer.max_node_w < math.huge
end

-- Returns a function from a request to an Annotation, or to nil.
local function daemon_at(settings)
    local client
    local function call(request)
        if not client then
            local open, why = package.loadlib(settings.module_folder .. "/hpcpower_shim.so", "luaopen_hpcpower_shim")
            if not open then return nil, why end
            client = open().client(settings.socket, settings.deadline_ms)
        end
        local answer, why = client:annotate(request)
        if answer and not plausible(answer) then return nil, "implausible reply" end
        return answer, why
    end
    return function(request)
        local ok, answer, why = pcall(call, request)
        if ok and answer then return answer end
        log("no prediction from " .. settings.socket, ok and why or answer)
    end
end

---- The hooks ----

local function is_later_component(job)
    return count(job.het_job_offset) > 0
end

-- What the job may still take. The components of a heterogeneous job arrive in order, and start only together.
local function room_w(plugin, policy, job)
    if not is_later_component(job) then return policy.limit_w end
    return policy.het_components and policy.limit_w - (plugin.het_taken_w[job.user_id] or 0) or 0
end

local function submit(plugin, job, part_list, submit_uid)
    local policy = plugin.policy()
    if policy.trusted[submit_uid] and job.name == HOLDER_NAME then return end
    local request = request_of(job)
    local answer = plugin.ask(request)
    if policy.limit_w > 0 then
        local watts = fallback_w(policy, request, part_list)
        watts = max(min(watts and (answer and answer.reserve_w or watts) or 0, room_w(plugin, policy, job)), 0)
        local others = split_licences(job.licenses, policy.licence)
        local licences = join_licences(others, policy.licence, watts)
        if has_alternatives(job.licenses) or #licences > MAX_FIELD_BYTES then
            watts = 0
        elseif licences ~= (job.licenses or "") then
            job.licenses = licences
        end
        if job.het_job_offset ~= NO_VAL then
            local earlier_w = is_later_component(job) and plugin.het_taken_w[job.user_id] or 0
            plugin.het_taken_w[job.user_id] = earlier_w + watts
        end
    end
    write_note(job, policy.field, answer and answer.note)
end

local function recomputed_w(plugin, policy, job, update, part_list)
    if is_later_component(job) and not policy.het_components then return 0 end
    local request = request_of(after_update(job, update))
    local watts = fallback_w(policy, request, part_list)
    local answer = watts and plugin.ask(request)
    return answer and answer.reserve_w or watts or 0
end

-- Never sets admin_comment, nor a running job's licences: either gets the owner's whole update denied.
local function modify(plugin, update, job, part_list, modify_uid)
    local policy = plugin.policy()
    if policy.trusted[modify_uid] then return end
    if policy.field == "comment" and update.comment then write_note(update, "comment", (job.comment or ""):match(NOTE)) end
    local asked, resized = update.licenses, resizes(update)
    if policy.limit_w == 0 or not (asked or resized) then return end

    local held_others, held_w = split_licences(job.licenses, policy.licence)
    if has_alternatives(job.licenses) then held_w = 0 end
    if has_alternatives(asked or job.licenses) then return held_w > 0 and slurm.ESLURM_ACCESS_DENIED or nil end
    local others = asked and split_licences(asked, policy.licence) or held_others

    local pending = job.job_state % 256 == 0 -- the higher bits are flags
    if not pending then
        if not asked or held_w == 0 then return end
        if others ~= held_others then return slurm.ESLURM_ACCESS_DENIED end
        update.licenses = job.licenses -- Slurm skips a list that is the same
        return
    end
    -- Only upwards: the job's record lacks part of its request, and its name is the owner's to choose.
    local watts = held_w
    if resized or held_w == 0 then watts = max(watts, recomputed_w(plugin, policy, job, update, part_list)) end
    if not asked and watts == held_w then return end
    local licences = join_licences(others, policy.licence, min(watts, policy.limit_w))
    if licences ~= asked then update.licenses = licences end
end

-- Maps our wrappers to the site's functions, so that a second chain() replaces the first.
local wrapped = package.loaded["hpcpower.wrapped"] or setmetatable({}, {__mode = "k"})
package.loaded["hpcpower.wrapped"] = wrapped

local function wrap(site, ours)
    if wrapped[site] ~= nil then site = wrapped[site] end
    local function hook(...)
        if site then
            -- Slurm accepts a job after an error or a result that is no number, so it needs its licence then too.
            local ok, code = pcall(site, ...)
            if not ok then log("the site's job_submit.lua failed", code) end
            if ok and (tonumber(code) or slurm.SUCCESS) ~= slurm.SUCCESS then return code end
        end
        return ours(...) or slurm.SUCCESS
    end
    wrapped[hook] = site or false
    return hook
end

local function settings_from(given)
    local settings = setmetatable({}, {__index = DEFAULTS})
    for key, value in pairs(type(given) == "table" and given or {}) do
        if type(value) == type(DEFAULTS[key]) then
            settings[key] = value
        else
            log("ignoring setting " .. tostring(key), "expected socket, policy, module_folder (text), deadline_ms (number)")
        end
    end
    return settings
end

local function chain(given)
    local settings = settings_from(given)
    local plugin = {policy = policy_reader(settings.policy), ask = daemon_at(settings), het_taken_w = {}}
    slurm_job_submit = wrap(slurm_job_submit, function(...)
        local ok, why = pcall(submit, plugin, ...)
        if not ok then log("job accepted after an error", why) end
    end)
    slurm_job_modify = wrap(slurm_job_modify, function(update, ...)
        local ok, code = pcall(modify, plugin, update, ...)
        if ok then return code end
        log("error in an update", code)
        return update.licenses and slurm.ESLURM_ACCESS_DENIED
    end)
end

return {chain = chain}
