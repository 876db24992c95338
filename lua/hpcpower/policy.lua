-- The policy file, which the daemon writes and the plugin reads by itself: it must hold when all else fails.

local MAX_POLICY_BYTES = 1024 * 1024
local MAX_LICENCES = 2147483647
local ENOENT = 2
local floor, min = math.floor, math.min

local ANNOTATE_ONLY = {field = "admin_comment", limit_w = 0, trusted = {[0] = true}, partitions = {}}

local function amount(text, key)
    local number = text and text:match("^%d+%.?%d*$") and tonumber(text)
    return number and number <= MAX_LICENCES and number or error("bad or missing " .. key, 0)
end

local function flag(text, key)
    if text ~= "0" and text ~= "1" then error("bad or missing " .. key, 0) end
    return text == "1"
end

local function licence_name(text)
    return (text or ""):match("^[%w_.@-]+$") or error("bad or missing licence", 0)
end

-- `licences` lists every licence of ours, and `clamp_w` holds the most that one job may take of each.
local function add_licence(policy, name, clamp_w)
    if not policy.clamp_w[name] then policy.licences[#policy.licences + 1] = name end
    policy.clamp_w[name] = min(policy.clamp_w[name] or MAX_LICENCES, floor(clamp_w))
end

local function add_partition(policy, line)
    local words = {}
    for key, value in line:gmatch("([%w_]+)=(%S*)") do words[key] = value end
    local partition = {enforce = flag(words.enforce, "enforce"), domains = {}}
    for _, key in ipairs {"node_w", "cpus", "gpus", "nodes"} do partition[key] = amount(words[key], key) end
    for domain in (words.domains or ""):gmatch("[^,]+") do
        local name, clamp_w = domain:match("^(.*):(.*)$")
        add_licence(policy, licence_name(name), amount(clamp_w, "domains"))
        partition.domains[#partition.domains + 1] = name
    end
    policy.partitions[words.partition] = partition
end

-- Each layer of the hierarchical resource is TOTAL:NODES.
local function add_layers(policy, text)
    for layer in text:gmatch("[^,]+") do
        local total_w, nodes = layer:match("^(.*):(.*)$")
        policy.per_node = policy.licence .. "_per_node"
        policy.layers[#policy.layers + 1] = {total_w = amount(total_w, "layers"), nodes = amount(nodes, "layers")}
        add_licence(policy, policy.per_node, policy.layers[#policy.layers].total_w)
    end
end

local function parse(text)
    if #text > MAX_POLICY_BYTES then error("larger than 1 MiB", 0) end
    local values, partition_lines = {}, {}
    for line in text:gmatch("%S[^\r\n]*") do
        local key, value = line:match("^([%w_]+)=(%S*)")
        if key == "partition" then
            partition_lines[#partition_lines + 1] = line
        elseif key then
            values[key] = value
        elseif line:sub(1, 1) ~= "#" then
            error("a line is not key=value", 0)
        end
    end
    if values.version ~= "1" then error("not version 1", 0) end
    if values.field ~= "admin_comment" and values.field ~= "comment" then error("bad or missing field", 0) end
    local policy = {
        field = values.field,
        limit_w = floor(amount(values.limit_w, "limit_w")),
        het_components = flag(values.het_components or "0", "het_components"),
        trusted = {}, partitions = {}, licences = {}, clamp_w = {}, layers = {},
    }
    if policy.limit_w > 0 then
        policy.licence = licence_name(values.licence)
        add_licence(policy, policy.licence, policy.limit_w)
        add_layers(policy, values.layers or "")
    end
    for _, line in ipairs(partition_lines) do add_partition(policy, line) end
    for uid in (values.trusted_uids or "0"):gmatch("[^,]+") do
        policy.trusted[tonumber(uid:match("^%d+$") or error("bad trusted_uids", 0))] = true
    end
    return policy
end

-- Reading the file costs microseconds, so a lower clamp is in force for the very next job.
local function reader(path, log)
    local policy, parsed_text = ANNOTATE_ONLY, nil
    return function()
        local file, why, errno = io.open(path, "rb")
        if not file then
            if errno == ENOENT then policy, parsed_text = ANNOTATE_ONLY, nil else log("unreadable policy", why) end
            return policy
        end
        local size = file:seek("end") or 0
        file:seek("set")
        local text = file:read(min(size, MAX_POLICY_BYTES + 1)) or ""
        file:close()
        if text ~= parsed_text then
            local ok, result = pcall(parse, text)
            if ok then policy, parsed_text = result, text else log("ignoring damaged " .. path, result) end
        end
        return policy
    end
end

return {reader = reader}
