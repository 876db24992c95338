"""Adding to the history, and training on it."""

from hpcpower.app import models
from hpcpower.app.caller import Caller
from hpcpower.app.core import Core
from hpcpower.app.messages import finished_job
from hpcpower.app.status import model_info
from hpcpower_proto.v1 import admin_pb2 as pb


def import_jobs(core: Core, request: pb.ImportRequest, caller: Caller) -> pb.ImportReply:
    caller.require_admin()
    news = core.store.jobs.add_finished([finished_job(each) for each in request.jobs]) if request.jobs else []
    if request.last and core.live:
        core.live.reload()
    return pb.ImportReply(imported=len(news))


def train(core: Core, _request: pb.TrainRequest, caller: Caller) -> pb.TrainReply:
    caller.require_admin()
    if core.live:
        trained = core.live.refit()
    else:
        trained = models.fit(core)
        models.install(core, trained)
    return pb.TrainReply(
        installed=trained.model is not None,
        jobs=trained.jobs,
        reason=trained.reason,
        holdout_mape_pct=trained.holdout_mape_pct,
        model=model_info(core),
    )
