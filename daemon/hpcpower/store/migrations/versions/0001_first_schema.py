"""Jobs, submissions, documents, the audit record and curves."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "audit",
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("time_s", sa.Double(), nullable=False),
        sa.Column("actor", sa.Text(), nullable=False),
        sa.Column("change", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("number"),
    )
    op.create_table(
        "curves",
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("submit_s", sa.BigInteger(), nullable=False),
        sa.Column("attempt", sa.Integer(), nullable=False),
        sa.Column("cluster", sa.Text(), nullable=False),
        sa.Column("start_s", sa.BigInteger(), nullable=False),
        sa.Column("step_s", sa.Integer(), nullable=False),
        sa.Column("scope", sa.Text(), nullable=False),
        sa.Column("node_w", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("job_id", "submit_s", "attempt", "cluster"),
    )
    op.create_index("curves_by_start", "curves", ["start_s"], unique=False)
    op.create_index("curves_by_step", "curves", ["step_s", "start_s"], unique=False)
    op.create_table(
        "documents",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("body", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "election",
        sa.Column("seat", sa.Text(), nullable=False),
        sa.Column("holder", sa.Text(), nullable=False),
        sa.Column("until_s", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("seat"),
    )
    op.create_table(
        "jobs",
        sa.Column("job_id", sa.Text().with_variant(sa.Text(collation="C"), "postgresql"), nullable=False),
        sa.Column("submit_s", sa.BigInteger(), nullable=False),
        sa.Column("attempt", sa.Integer(), nullable=False),
        sa.Column("cluster", sa.Text(), nullable=False),
        sa.Column("user_name", sa.Text(), nullable=False),
        sa.Column("account", sa.Text(), nullable=False),
        sa.Column("partition_name", sa.Text(), nullable=False),
        sa.Column("qos", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("nodes", sa.Integer(), nullable=False),
        sa.Column("cpus", sa.Integer(), nullable=True),
        sa.Column("gpus", sa.Integer(), nullable=False),
        sa.Column("mem_mb", sa.Integer(), nullable=True),
        sa.Column("time_limit_s", sa.Integer(), nullable=True),
        sa.Column("exclusive", sa.Boolean(), nullable=False),
        sa.Column("script_tokens", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("start_s", sa.BigInteger(), nullable=True),
        sa.Column("end_s", sa.BigInteger(), nullable=True),
        sa.Column("node_list", sa.Text(), nullable=False),
        sa.Column("avg_node_w", sa.Double(), nullable=True),
        sa.Column("min_node_w", sa.Double(), nullable=True),
        sa.Column("max_node_w", sa.Double(), nullable=True),
        sa.Column("label_source", sa.Text(), nullable=True),
        sa.Column("label_scope", sa.Text(), nullable=True),
        sa.Column("node_job_id", sa.Text(), nullable=True),
        sa.Column("prediction", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("energy_j", sa.Double(), nullable=True),
        sa.Column("flags", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("job_id", "submit_s", "attempt", "cluster"),
    )
    op.create_index("jobs_by_end", "jobs", ["end_s", "start_s"], unique=False)
    op.create_index("jobs_by_submit", "jobs", ["submit_s"], unique=False)
    op.create_index("jobs_by_user", "jobs", ["user_name", "submit_s"], unique=False)
    op.create_table(
        "streams",
        sa.Column("node", sa.Text(), nullable=False),
        sa.Column("stream", sa.Text(), nullable=False),
        sa.Column("sequence", sa.BigInteger(), nullable=False),
        sa.Column("heard_s", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("node", "stream"),
    )
    op.create_table(
        "submissions",
        sa.Column("token", sa.Text(), nullable=False),
        sa.Column("time_s", sa.Double(), nullable=False),
        sa.Column("request", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("token"),
    )
    op.create_index(op.f("ix_submissions_time_s"), "submissions", ["time_s"], unique=False)
    op.create_table(
        "windows",
        sa.Column("node_job_id", sa.Text(), nullable=False),
        sa.Column("start_s", sa.BigInteger(), nullable=False),
        sa.Column("scope", sa.Text(), nullable=False),
        sa.Column("free_j", sa.Double(), nullable=False),
        sa.Column("free_node_s", sa.Double(), nullable=False),
        sa.Column("held_j", sa.Double(), nullable=False),
        sa.Column("held_node_s", sa.Double(), nullable=False),
        sa.Column("nodes_done", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("node_job_id", "start_s", "scope"),
    )
