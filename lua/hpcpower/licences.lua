-- Which licences a job needs, and Slurm's way of writing them. `watts` tables map a licence of ours to its count.

local ceil, floor, max, min = math.ceil, math.floor, math.max, math.min

-- A job that Slurm scatters over shared nodes draws no more than the same job packed, unless each node brings it GPUs.
local function most_nodes(request, partition)
    local tasks, nodes = max(request.tasks, 1), request.max_nodes
    if nodes > 0 then
        if request.tasks > 0 then nodes = min(nodes, tasks) end
    else
        local per_node = request.tasks_per_node
        if per_node == 0 then
            per_node = floor(partition.cpus / max(request.cpus_per_task, 1))
            if request.gpus_per_task > 0 then
                per_node = min(per_node, floor(partition.gpus / request.gpus_per_task))
            end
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

-- The licences that the job must take, and how much of each without an answer. None, unless a partition enforces.
local function needed(policy, request, part_list)
    local names, fallback_w = {policy.licence}, nil
    for name in (request.partition or default_partition(part_list)):gmatch("[^,]+") do
        local partition = policy.partitions[name] or policy.partitions["*"]
        for _, domain in ipairs(partition and partition.domains or {}) do names[#names + 1] = domain end
        if partition and partition.enforce then
            fallback_w = max(fallback_w or 1, ceil(partition.node_w * most_nodes(request, partition)))
        end
    end
    return fallback_w and names or {}, fallback_w
end

-- The job's count of the hierarchical resource. Slurm rejects a job that the layers could never hold, so this is at
-- most what fits wherever its nodes are.
local function per_node_w(policy, request, part_list, answer)
    local node_w, nodes = 0, 1
    for name in (request.partition or default_partition(part_list)):gmatch("[^,]+") do
        local partition = policy.partitions[name] or policy.partitions["*"]
        if partition then node_w, nodes = max(node_w, partition.node_w), max(nodes, most_nodes(request, partition)) end
    end
    if answer then node_w = ceil(min(answer.upper_node_w, answer.reserve_w / max(request.min_nodes, 1))) end
    for _, layer in ipairs(policy.layers) do node_w = min(node_w, floor(layer.total_w / min(nodes, layer.nodes))) end
    return node_w
end

-- Slurm refuses a list that mixes a|b with anything else.
local function has_alternatives(list)
    return (list or ""):find("|", 1, true) ~= nil
end

-- The list without our licences, and the watts that it has of them. Duplicates add up.
local function split(policy, list)
    local others, watts = {}, {}
    if has_alternatives(list) then return list, watts end
    for entry in (list or ""):gmatch("[^,;]+") do
        local name = entry:match("^[^:=]*")
        if policy.clamp_w[name] then
            watts[name] = (watts[name] or 0) + tonumber(entry:match("^[^:=]*[:=]%+?(%d+)$") or 1)
        else
            others[#others + 1] = entry
        end
    end
    return table.concat(others, ","), watts
end

-- Clamps, because Slurm rejects a request above a licence's total.
local function join(policy, others, watts)
    local entries = {others ~= "" and others or nil}
    for _, name in ipairs(policy.licences) do
        local count = min(watts[name] or 0, policy.clamp_w[name])
        if count >= 1 then entries[#entries + 1] = string.format("%s:%.0f", name, count) end
    end
    return table.concat(entries, ",")
end

return {needed = needed, per_node_w = per_node_w, has_alternatives = has_alternatives, split = split, join = join}
