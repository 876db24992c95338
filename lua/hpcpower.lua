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
local QUIET_S = 60
local max, min = math.max, math.min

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

-- The two lines that load this file swallow its errors, so it reports its own.
local folder = debug.getinfo(1, "S").source:match("^@(.*)%.lua$")
local function load_part(name)
    local ok, part = pcall(dofile, folder .. "/" .. name .. ".lua")
    if ok then return part end
    log("not loaded", part)
    error(part, 0)
end
local policies, requests, licences = load_part("policy"), load_part("request"), load_part("licences")

---- The daemon ----

local function plausible(answer)
    return #answer.note <= MAX_NOTE_BYTES and answer.note:match("^" .. NOTE .. "$") and answer.reserve_w >= 1
        and 0 < answer.min_node_w and answer.min_node_w <= answer.avg_node_w
        and answer.avg_node_w <= answer.max_node_w and answer.max_node_w < math.huge
end

local function load_shim(settings)
    local open, why = package.loadlib(settings.module_folder .. "/hpcpower_shim.so", "luaopen_hpcpower_shim")
    return open and open() or error(why, 0)
end

-- For a user without an association, Slurm fails a change of partition or account with whatever is in errno, such as
-- the ENOENT of a missing socket. Without the C module, looking up the user's name clears it too.
local function clear_errno(settings, update)
    if not (update.partition or update.account) then return end
    local ok, shim = pcall(load_shim, settings)
    if ok then shim.clear_errno() else return update.user_name end
end

-- Returns a function from a request to an Annotation, or to nil.
local function daemon_at(settings)
    local client
    local function call(request)
        client = client or load_shim(settings).client(settings.socket, settings.deadline_ms)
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

local function write_note(job, field, note)
    local old = job[field] or ""
    if #old > MAX_FIELD_BYTES then return end
    local new = old:gsub(" ?" .. NOTE, "")
    if note and #new + 1 + #note <= MAX_FIELD_BYTES then new = new == "" and note or new .. " " .. note end
    if new ~= old then job[field] = new end
end

local function write_licences(plugin, policy, job, request, part_list, answer)
    -- The components of a heterogeneous job arrive in order and start together, so they share one clamp.
    local component, taken_w = requests.component(job), {}
    if component then
        taken_w = component > 0 and plugin.het_taken_w[job.user_id] or taken_w
        plugin.het_taken_w[job.user_id] = taken_w
    end
    local old = job.licenses or ""
    if #old > MAX_FIELD_BYTES or licences.has_alternatives(old) then return end

    local watts = {}
    if (component or 0) == 0 or policy.het_components then
        local names, fallback_w = licences.needed(policy, request, part_list)
        for _, name in ipairs(names) do
            watts[name] = min(answer and answer.reserve_w or fallback_w, policy.clamp_w[name] - (taken_w[name] or 0))
        end
        if policy.per_node and fallback_w and not component then
            watts[policy.per_node] = licences.per_node_w(policy, request, part_list, answer)
        end
    end
    local new = licences.join(policy, (licences.split(policy, old)), watts)
    if #new > MAX_FIELD_BYTES then return end
    if new ~= old then job.licenses = new end
    for name, count in pairs(watts) do taken_w[name] = (taken_w[name] or 0) + count end
end

-- A preference replaces the job's constraint, and Slurm 22.05 rejects a job that the preferred nodes could never run.
-- The daemon answers for the size of the request; these are the choices of nodes that it does not see.
local NODE_CHOICES = {"prefer", "features", "req_nodes", "exc_nodes", "reservation"}

local function write_preference(job, feature)
    if not feature:match("^[%w_.-]+$") or requests.component(job) or requests.names_gres(job) then return end
    for _, key in ipairs(NODE_CHOICES) do
        if (job[key] or "") ~= "" then return end
    end
    if job.contiguous ~= 1 then job.prefer = feature end
end

local function submit(plugin, job, part_list, submit_uid)
    local policy = plugin.policy()
    if policy.trusted[submit_uid] and job.name == HOLDER_NAME then return end
    local request = requests.of(job)
    local answer = plugin.ask(request)
    if policy.limit_w > 0 then write_licences(plugin, policy, job, request, part_list, answer) end
    write_note(job, policy.field, answer and answer.note)
    if answer then write_preference(job, answer.prefer) end
end

-- Only upwards: the job's record lacks part of its request, and its name is the owner's to choose.
local function raise(plugin, policy, watts, request, part_list)
    local names, fallback_w = licences.needed(policy, request, part_list)
    local answer = fallback_w and plugin.ask(request)
    for _, name in ipairs(names) do watts[name] = max(watts[name] or 0, answer and answer.reserve_w or fallback_w) end
end

-- Never sets admin_comment, nor a running job's licences: either gets the owner's whole update denied.
-- The tasks of an array share one `update`, so its licences may be those that were written for another task.
local function modify(plugin, update, job, part_list, modify_uid)
    local policy = plugin.policy()
    if policy.trusted[modify_uid] then return end
    if policy.field == "comment" and update.comment then
        write_note(update, "comment", (job.comment or ""):match(NOTE))
    end
    local asked, resized = update.licenses, requests.resizes(update)
    if policy.limit_w == 0 or not (asked or resized) then return end
    if #(asked or "") > MAX_FIELD_BYTES then return slurm.ESLURM_INVALID_LICENSES end

    local held_others, watts = licences.split(policy, job.licenses)
    local holds = next(watts) ~= nil
    if licences.has_alternatives(asked or job.licenses) then return holds and slurm.ESLURM_ACCESS_DENIED end
    local others = asked and licences.split(policy, asked) or held_others

    if job.job_state % 256 ~= 0 then -- not pending; the higher bits are flags
        if not (asked and holds) then return end
        if others ~= held_others then return slurm.ESLURM_ACCESS_DENIED end
        update.licenses = job.licenses -- Slurm skips a list that is the same
        return
    end
    -- Slurm 25.11 stops holding a waiting job to a hierarchical resource once its licences have been changed.
    if policy.per_node and watts[policy.per_node] then
        if resized or others ~= held_others then return slurm.ESLURM_ACCESS_DENIED end
        update.licenses = job.licenses
        return
    end
    if (resized or not holds) and ((requests.component(job) or 0) == 0 or policy.het_components) then
        raise(plugin, policy, watts, requests.after_update(job, update), part_list)
    end
    local new = licences.join(policy, others, watts)
    if new ~= (asked or job.licenses or "") then update.licenses = new end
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
            log("ignoring setting " .. tostring(key), "unknown, or of the wrong type")
        end
    end
    return settings
end

local function chain(given)
    local settings = settings_from(given)
    local plugin = {policy = policies.reader(settings.policy, log), ask = daemon_at(settings), het_taken_w = {}}
    slurm_job_submit = wrap(slurm_job_submit, function(...)
        local ok, why = pcall(submit, plugin, ...)
        if not ok then log("job accepted after an error", why) end
    end)
    slurm_job_modify = wrap(slurm_job_modify, function(update, ...)
        local ok, code = pcall(modify, plugin, update, ...)
        if not ok then
            log("error in an update", code)
            code = update.licenses and slurm.ESLURM_ACCESS_DENIED
        end
        pcall(clear_errno, settings, update)
        return code
    end)
end

return {chain = chain}
