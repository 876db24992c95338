"""The schema. A change here needs a migration; a test compares the two."""

import sqlalchemy as sa

metadata = sa.MetaData()

# Compared byte by byte, so that an array's tasks lie together in the index.
_ID = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")

jobs = sa.Table(
    "jobs",
    metadata,
    sa.Column("job_id", _ID, nullable=False),
    sa.Column("submit_s", sa.BigInteger, nullable=False),
    sa.Column("attempt", sa.Integer, nullable=False),
    sa.Column("cluster", sa.Text, nullable=False),
    sa.Column("user_name", sa.Text, nullable=False),
    sa.Column("account", sa.Text, nullable=False),
    sa.Column("partition_name", sa.Text, nullable=False),
    sa.Column("qos", sa.Text, nullable=False),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("nodes", sa.Integer, nullable=False),
    sa.Column("cpus", sa.Integer),
    sa.Column("gpus", sa.Integer, nullable=False),
    sa.Column("mem_mb", sa.Integer),
    sa.Column("time_limit_s", sa.Integer),
    sa.Column("exclusive", sa.Boolean, nullable=False),
    sa.Column("script_tokens", sa.Text, nullable=False),
    sa.Column("state", sa.Text, nullable=False),
    sa.Column("start_s", sa.BigInteger),
    sa.Column("end_s", sa.BigInteger),
    sa.Column("node_list", sa.Text, nullable=False),
    sa.Column("avg_node_w", sa.Double),
    sa.Column("min_node_w", sa.Double),
    sa.Column("max_node_w", sa.Double),
    sa.Column("label_source", sa.Text),
    sa.Column("label_scope", sa.Text),
    # The rest is known only of jobs that the daemon saw.
    sa.Column("node_job_id", sa.Text),
    sa.Column("prediction", sa.JSON(none_as_null=True)),
    sa.Column("energy_j", sa.Double),
    sa.Column("flags", sa.Text),
    sa.PrimaryKeyConstraint("job_id", "submit_s", "attempt", "cluster"),
    sa.Index("jobs_by_end", "end_s", "start_s"),
    sa.Index("jobs_by_submit", "submit_s"),
    sa.Index("jobs_by_user", "user_name", "submit_s"),
)

# Submissions wait here for their jobs; an array's tasks may appear over weeks.
submissions = sa.Table(
    "submissions",
    metadata,
    sa.Column("token", sa.Text, primary_key=True),
    sa.Column("time_s", sa.Double, nullable=False, index=True),
    sa.Column("request", sa.JSON, nullable=False),
)

# Small documents, such as the budget and the poller's place in accounting.
documents = sa.Table(
    "documents",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("body", sa.Text, nullable=False),
)

audit = sa.Table(
    "audit",
    metadata,
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("time_s", sa.Double, nullable=False),
    sa.Column("actor", sa.Text, nullable=False),
    sa.Column("change", sa.Text, nullable=False),
)

# One row: the daemon that acts, where several share the store.
election = sa.Table(
    "election",
    metadata,
    sa.Column("seat", sa.Text, primary_key=True),
    sa.Column("holder", sa.Text, nullable=False),
    sa.Column("until_s", sa.Double, nullable=False),
)

# The last sample stored from each collector's stream: what makes a resent batch harmless.
streams = sa.Table(
    "streams",
    metadata,
    sa.Column("node", sa.Text, primary_key=True),
    sa.Column("stream", sa.Text, primary_key=True),
    sa.Column("sequence", sa.BigInteger, nullable=False),
    sa.Column("heard_s", sa.Double, nullable=False),
)

# Samples summed over a job's nodes, per window, until its curve is complete. They are filed under the id that
# nodes know, because they may arrive before the poller has seen the job.
windows = sa.Table(
    "windows",
    metadata,
    sa.Column("node_job_id", sa.Text, primary_key=True),
    sa.Column("start_s", sa.BigInteger, primary_key=True),
    sa.Column("scope", sa.Text, primary_key=True),
    sa.Column("free_j", sa.Double, nullable=False),
    sa.Column("free_node_s", sa.Double, nullable=False),
    sa.Column("held_j", sa.Double, nullable=False),
    sa.Column("held_node_s", sa.Double, nullable=False),
    sa.Column("nodes_done", sa.Integer, nullable=False),
)

curves = sa.Table(
    "curves",
    metadata,
    sa.Column("job_id", sa.Text, primary_key=True),
    sa.Column("submit_s", sa.BigInteger, primary_key=True),
    sa.Column("attempt", sa.Integer, primary_key=True),
    sa.Column("cluster", sa.Text, primary_key=True),
    sa.Column("start_s", sa.BigInteger, nullable=False),
    sa.Column("step_s", sa.Integer, nullable=False),
    sa.Column("scope", sa.Text, nullable=False),
    sa.Column("node_w", sa.LargeBinary, nullable=False),  # little-endian 32-bit floats; NaN where missing
    sa.Index("curves_by_start", "start_s"),
    sa.Index("curves_by_step", "step_s", "start_s"),
)
