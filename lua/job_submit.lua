-- A job_submit.lua for a site that has none. A site that has one appends only the last two lines to it.
-- Keep both functions: without them slurmctld refuses to start whenever hpcpower.lua is missing.

function slurm_job_submit(job_desc, part_list, submit_uid)
    return slurm.SUCCESS
end

function slurm_job_modify(job_desc, job_rec, part_list, modify_uid)
    return slurm.SUCCESS
end

local ok, hpcpower = pcall(dofile, "/usr/share/hpcpower/hpcpower.lua")
if ok then hpcpower.chain() end
