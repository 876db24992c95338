"""The admin API's methods. Each is imported when it is first called, so a quick question loads no model."""

import importlib
from typing import TYPE_CHECKING

from google.protobuf.message import Message

from hpcpower.app.caller import Caller
from hpcpower_proto.v1 import admin_pb2, forecast_pb2, node_forecast_pb2, usage_pb2

if TYPE_CHECKING:
    from hpcpower.app.core import Core

SERVICES = [
    service
    for module in (admin_pb2, forecast_pb2, node_forecast_pb2, usage_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
]

_FUNCTIONS = {
    "Status": "status.status",
    "ListNodes": "status.list_nodes",
    "Predict": "predictions.predict",
    "Explain": "predictions.explain",
    "ListJobs": "jobs.list_jobs",
    "GetJob": "jobs.get_job",
    "Import": "history.import_jobs",
    "Train": "history.train",
    "GetBudget": "budget_view.get_budget",
    "ListAudit": "budget_view.list_audit",
    "ForecastPower": "forecasting.forecast_power",
    "ForecastGpu": "gpu_forecasting.forecast_gpu",
    "ForecastLoad": "load_forecasting.forecast_load",
    "Report": "usage.report",
    "Price": "tariffs.price",
    "Overview": "metrics_overview.overview",
    "ChangeBudget": "budget_changes.change_budget",
}


def perform(core: "Core", method: str, request: Message, caller: Caller) -> Message:
    module, function = _FUNCTIONS[method].split(".")
    reply: Message = getattr(importlib.import_module(f"hpcpower.app.{module}"), function)(core, request, caller)
    return reply
