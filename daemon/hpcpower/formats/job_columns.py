"""The names under which job tables give each field, and their units."""

from collections.abc import Mapping
from typing import NamedTuple

from hpcpower.domain.errors import InputError
from hpcpower.domain.job import MIN_PLAUSIBLE_NODE_W
from hpcpower.formats.table import Table, column_key

# Each field's other names, best first. Case, spaces and punctuation do not count.
ALIASES = {
    "job_id": "job_number jobnum job_no id job",
    "cluster": "cluster_name",
    "user": "user_name user_id uid owner",
    "account": "project account_name project_id",
    "partition": "queue partition_name queue_name",
    "qos": "",
    "name": "job_name",
    "nodes": "num_nodes_alloc alloc_nodes nodes_alloc nodes_used nnodes num_nodes node_count number_of_nodes"
    " nodes nodes_req req_nodes num_nodes_req",
    "cpus": "cpus_req req_cpus processors_req num_cpus_req num_cores_req ncpus num_cpus cpu_count cores num_cores"
    " ncores processors procs alloc_cpus",
    "gpus": "gpus_req req_gpus gpus_requested num_gpus_req ngpus num_gpus gpu_count",
    "mem_mb": "memory_mb mem_req req_mem mem memory",
    "mem_gb": "memory_gb",
    "time_limit_s": "time_limit_sec time_limit_seconds wallclock_req walltime_req req_walltime requested_time",
    "time_limit_min": "time_limit_minutes timelimit_raw",
    "time_limit_h": "time_limit_hours",
    "time_limit": "",
    "exclusive": "",
    "submit_time": "submit submitted submitted_at submission_time submit_date time_submit queued_at",
    "start_time": "start started started_at start_date time_start begin_time begin",
    "end_time": "end ended ended_at end_date time_end finish_time finished finished_at completion_time",
    "runtime_s": "run_time elapsed elapsed_s elapsed_raw duration duration_s wallclock_used",
    "state": "job_state status",
    "node_list": "hosts host_list",
    "avg_node_w": "mean_node_w node_w avg_node_power avg_node_power_w avg_power_per_node power_per_node watts_per_node",
    "min_node_w": "min_node_power min_node_power_w min_power_per_node",
    "max_node_w": "max_node_power max_node_power_w max_power_per_node peak_node_w",
    "avg_job_w": "avg_job_power total_power_w",
    "min_job_w": "min_job_power",
    "max_job_w": "max_job_power",
    "energy_j": "energy_joules consumed_energy_raw consumed_energy consumed_energy_joules",
    "energy_wh": "",
    "energy_kwh": "",
    "job_w_series": "",
}
# A field's own name comes first unless it is listed: beside a count, `nodes` holds their names.
NAMES = {
    field: (*([] if field in aliases.split() else [field]), *aliases.split()) for field, aliases in ALIASES.items()
}
# Fields that say one thing in different units: a table's first one counts.
TIME_LIMIT_UNITS_S = {"time_limit_s": 1, "time_limit_min": 60, "time_limit_h": 3600, "time_limit": None}
MEMORY_UNITS_MB = {"mem_mb": 1, "mem_gb": 1024}
ENERGY_UNITS_J = {"energy_j": 1, "energy_wh": 3600, "energy_kwh": 3.6e6}
POWER_FIELDS = ("avg_node_w", "avg_job_w", "job_w_series", *ENERGY_UNITS_J)
_ALTERNATIVES = (TIME_LIMIT_UNITS_S, MEMORY_UNITS_MB, POWER_FIELDS)
# These might be per node or per job, in any unit.
UNCLEAR_POWER = ("power", "power_w", "watts", "avg_power", "avg_power_w", "average_power", "mean_power", "energy")


class Layout(NamedTuple):
    """A published table whose names or units differ from the common ones."""

    marks: tuple[str, ...] = ()
    columns: Mapping[str, str] = {}
    min_node_w: float = MIN_PLAUSIBLE_NODE_W


LAYOUTS = {
    # github.com/francescoantici/PM100-data: a sample every 20 s, summed over the job's nodes.
    "pm100": Layout(
        ("node_power_consumption", "num_nodes_alloc"),
        {
            "job_w_series": "node_power_consumption",
            "nodes": "num_nodes_alloc",
            "time_limit_min": "time_limit",
            "mem_gb": "mem_req",
            "account": "group_id",
        },
    ),
    # github.com/francescoantici/F-DATA: watts are summed over the nodes. Most Fugaku nodes draw 40 to 110 W; the
    # publishers take 10 W as the floor.
    "f-data": Layout(
        ("jid", "avgpcon", "nnuma"),
        {
            "job_id": "jid",
            "user": "usr",
            "name": "jnam",
            "partition": "jobenv_req",
            "qos": "freq_req",
            "nodes": "nnuma",
            "cpus": "cnumr",
            "time_limit_s": "elpl",
            "submit_time": "adt",
            "start_time": "sdt",
            "end_time": "edt",
            "avg_job_w": "avgpcon",
            "min_job_w": "minpcon",
            "max_job_w": "maxpcon",
        },
        min_node_w=10.0,
    ),
}


def known_names(mapping: Mapping[str, str] | None) -> list[str]:
    published = [name for layout in LAYOUTS.values() for name in layout.columns.values()]
    return [*(name for names in NAMES.values() for name in names), *published, *(mapping or {}).values()]


def recognise_layout(table: Table) -> str | None:
    keys = set(map(column_key, table.names))
    return next((name for name, layout in LAYOUTS.items() if keys.issuperset(map(column_key, layout.marks))), None)


def place_fields(table: Table, layout: Layout, mapping: Mapping[str, str]) -> dict[str, int]:
    """Each field's column: by the user's mapping, else the layout's, else by name."""
    places: dict[str, int] = {}
    for field, name in mapping.items():
        if field not in NAMES:
            raise InputError(f"--map {field}={name}: there is no such field. The fields: {', '.join(NAMES)}.")
        if (place := table.find(name)) is None:
            raise table.lacks(f"--map {field}={name}")
        places[field] = place
    for field, names in [*((field, (name,)) for field, name in layout.columns.items()), *NAMES.items()]:
        rivals = next((group for group in _ALTERNATIVES if field in group), (field,))
        if not any(rival in places for rival in rivals):
            place = table.find(*names)
            if place is not None and place not in places.values():
                places[field] = place
    _check(table, places)
    return places


def _check(table: Table, places: Mapping[str, int]) -> None:
    advice = "Name it with --map {}=COLUMN, or give --columns if the file has no header."
    if "start_time" not in places:
        raise table.lacks("start_time", advice.format("start_time"))
    if "end_time" not in places and "runtime_s" not in places:
        raise table.lacks("end_time", advice.format("end_time"))
    if "nodes" not in places and "node_list" not in places:
        raise table.lacks("nodes", advice.format("nodes"))
    if not any(field in places for field in POWER_FIELDS) and (place := table.find(*UNCLEAR_POWER)) is not None:
        name = table.names[place]
        raise InputError(
            f"{table.path}: the column {name!r} does not say what it measures. Give --map 'avg_node_w={name}' for watts"
            " per node, or map it to avg_job_w (all nodes), energy_j, energy_wh or energy_kwh."
        )
