std = "min"
max_line_length = 120
include_files = {"lua/**/*.lua", "tests/plugin/*.lua"}
read_globals = {"slurm"}
globals = {"slurm_job_submit", "slurm_job_modify"}
files["lua/job_submit.lua"] = {unused_args = false}
files["tests/plugin"] = {globals = {"slurm", "package"}}
