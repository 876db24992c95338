"""Who may do what over TCP, with real TLS and a real munged, on loopback."""

import contextlib
import time

import grpc
import pytest

from hpcpower.app.config import load_config
from hpcpower.domain.errors import InputError
from hpcpower.sandbox.daemon import PrivateDaemon
from hpcpower.sandbox.history import synthetic_history, write_table
from hpcpower.sandbox.processes import free_ports
from hpcpower.sandbox.slurm import PROGRAMS, PrivateSlurm
from hpcpower_proto import munge
from hpcpower_proto.v1 import admin_pb2, telemetry_pb2
from hpcpower_proto.v1.admin_pb2_grpc import AdminStub
from hpcpower_proto.v1.submit_pb2 import Submission
from hpcpower_proto.v1.telemetry_pb2_grpc import TelemetryStub
from support.collector import eventually, running_collector, scratch_settings, write_config
from support.services import open_folder, require, require_root
from support.sysfs import acpi_meter
from support.tls import Authority

UNPROVEN, DENIED = grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED


class Served:
    """Job 1 is nobody's; job 2, with the same name, is root's."""

    def __init__(self, folder, **network):
        self.folder, self.authority = folder, Authority(folder)
        self.address = f"127.0.0.1:{free_ports('127.0.0.1', 1)[0]}"
        cert_file, key_file = self.authority.issue("localhost")
        files = {"cert_file": cert_file, "key_file": key_file, "ca_file": self.authority.ca_file}
        self.daemon = PrivateDaemon(folder, network={"listen": self.address, **files, **network})
        jobs = zip(synthetic_history(2, int(time.time())), ("nobody", "root"), strict=True)
        write_table(
            (job._replace(request=job.request._replace(user=user, name="x")) for job, user in jobs), folder / "j.csv"
        )
        self.daemon.ctl("import", folder / "j.csv")

    def channel(self, name=None, authority=None):
        own = [path.read_bytes() for path in reversed((authority or self.authority).issue(name))] if name else []
        return grpc.secure_channel(
            self.address, grpc.ssl_channel_credentials(self.authority.ca_file.read_bytes(), *own)
        )


def code(method, request, credential=None):
    try:
        method(request, timeout=30, metadata=[(munge.METADATA_KEY, credential)] if credential else None)
    except grpc.RpcError as error:
        return error.code()
    return grpc.StatusCode.OK


def report(node="n1"):
    return telemetry_pb2.ReportRequest(node=node, stream_id="s", sent_at=time.time())


@pytest.fixture(scope="module")
def by_munge():
    require(*PROGRAMS, "munge")
    require_root()
    with open_folder() as folder, PrivateSlurm(folder / "slurm", plugin=False) as slurm:
        served = Served(folder, munge_socket=slurm.munge_socket)
        served.munge_socket = slurm.munge_socket

        def credential(user, *purpose):
            payload = munge.payload_for(*purpose or ["Admin"]).decode()
            return slurm.run("munge", f"--socket={slurm.munge_socket}", user=user, stdin=payload).stdout.strip()

        served.credential = credential
        with served.daemon, served.channel() as channel:
            served.admin, served.telemetry = AdminStub(channel), TelemetryStub(channel)
            yield served


def test_no_credential_a_damaged_one_and_a_replayed_one_are_refused(by_munge):
    for method, request, purpose in (
        (by_munge.admin.Status, admin_pb2.StatusRequest(), ["Admin"]),
        (by_munge.telemetry.Report, report(), ["Telemetry", "n1"]),
    ):
        credential = by_munge.credential("root", *purpose)
        tries = (None, credential[:-9] + "AAAAAAAA:", credential, credential)
        assert [code(method, request, each) for each in tries] == [UNPROVEN, UNPROVEN, grpc.StatusCode.OK, UNPROVEN]


def test_only_root_reports_and_only_for_the_node_in_its_credential(by_munge):
    send = by_munge.telemetry.Report
    assert code(send, report(), by_munge.credential("nobody", "Telemetry", "n1")) is DENIED
    assert code(send, report("n2"), by_munge.credential("root", "Telemetry", "n1")) is UNPROVEN
    assert code(send, report(), by_munge.credential("root", "Admin")) is UNPROVEN


def test_a_user_sees_only_their_own_jobs(by_munge):
    def as_nobody(method, request):
        return method(request, timeout=30, metadata=[(munge.METADATA_KEY, by_munge.credential("nobody"))])

    admin = by_munge.admin
    assert [job.job_id for job in as_nobody(admin.ListJobs, admin_pb2.JobQuery()).jobs] == ["1"]
    assert not as_nobody(admin.Explain, admin_pb2.JobQuery(job_id="1")).similar
    assert as_nobody(admin.Predict, Submission(user=b"nobody")).prediction.avg_node_w > 0
    for method in (admin.GetJob, admin.Explain):
        assert code(method, admin_pb2.JobQuery(job_id="2"), by_munge.credential("nobody")) is grpc.StatusCode.NOT_FOUND
        assert code(method, admin_pb2.JobQuery(job_id="2"), by_munge.credential("root")) is grpc.StatusCode.OK


@pytest.mark.parametrize(
    ("method", "request_"),
    [
        ("ListJobs", admin_pb2.JobQuery(user="root")),
        ("Predict", Submission(user=b"root")),
        ("ChangeBudget", admin_pb2.BudgetChange(watts=9000)),
        ("GetBudget", admin_pb2.BudgetQuery()),
        ("Import", admin_pb2.ImportRequest()),
        ("Train", admin_pb2.TrainRequest()),
        ("ListNodes", admin_pb2.NodeQuery()),
        ("ListAudit", admin_pb2.AuditQuery()),
    ],
)
def test_the_rest_needs_an_administrator(by_munge, method, request_):
    assert code(getattr(by_munge.admin, method), request_, by_munge.credential("nobody")) is DENIED


def test_a_real_collector_and_hpcpowerctl_get_through(by_munge):
    folder, reach = by_munge.folder, {"ca_file": by_munge.authority.ca_file, "munge_socket": by_munge.munge_socket}
    quick = {"sample_s": 0.1, "interval_s": 0.2, "report_s": 0.2, "sensors": ["acpi"], "node": "n7"}
    settings = scratch_settings(folder / "node", daemons=[by_munge.address], **reach, **quick)
    acpi_meter(settings["sysfs_root"], 321)
    remote = PrivateDaemon(folder / "login", network={"address": by_munge.address, **reach})
    with running_collector(write_config(folder / "collector.toml", settings)):
        eventually(lambda: 321 in [node["power_w"] for node in remote.ctl("nodes")["nodes"]])


def test_client_certificates_serve_where_there_is_no_munge():
    with open_folder() as folder, contextlib.ExitStack() as stack:
        served = Served(folder, auth="certificates", admins=["ada"])
        stack.enter_context(served.daemon)

        def codes(channel):
            with channel:
                telemetry, admin = TelemetryStub(channel), AdminStub(channel)
                return code(telemetry.Report, report()).name, code(admin.ListAudit, admin_pb2.AuditQuery()).name

        assert codes(served.channel("n1")) == ("OK", "PERMISSION_DENIED")
        assert codes(served.channel("user:ada")) == ("PERMISSION_DENIED", "OK")
        for other in ("n2", "user:bob"):
            assert codes(served.channel(other)) == ("PERMISSION_DENIED", "PERMISSION_DENIED")
        for stranger in (
            served.channel(),
            served.channel("n1", Authority(folder, "other")),
            grpc.insecure_channel(served.address),
        ):
            assert codes(stranger) == ("UNAVAILABLE", "UNAVAILABLE")


def test_tcp_cannot_be_configured_without_tls(tmp_path):
    (tmp_path / "c.toml").write_text('[network]\nlisten = "127.0.0.1:7461"\n')
    with pytest.raises(InputError, match="always TLS"):
        load_config(tmp_path / "c.toml")
