"""TorchServe's handler protocol, on top of the library's request path.

It does not extend BaseHandler, whose explain and describe branches would go around the guard.
"""

import json
import os
from http import HTTPStatus
from pathlib import Path
from typing import Any

import torch
from ts.context import Context

from flowguard.bundle import Bundle
from flowguard.guard import Guard
from flowguard.handlers import overhead
from flowguard.handlers.metrics import export
from flowguard.serving.decision_log import DecisionLog
from flowguard.serving.meter import Meter
from flowguard.serving.service import Request, Response, Service
from flowguard.serving.settings import load_settings

Fields = dict[str, Any]


class Handler:
    """TorchServe calls it once with no data, to load, and then with each batch.

    With no `defense`, the archive's configuration names it.
    """

    def __init__(self, defense: str | None = None) -> None:
        self.defense = defense

    def __call__(self, data: list[Fields] | None, context: Context) -> list[bytes] | None:
        if data is None:
            self.service = load_service(context, self.defense, "bundle")
            overhead.trim()
            return None
        requests = [request_at(context, index, fields) for index, fields in enumerate(data)]
        answers = iter(self.service.respond([each for each in requests if not each.describes]))
        description = Response(200, {"query": self.service.guard.schema.public()})
        return [
            sent(context, index, description if request.describes else next(answers))
            for index, request in enumerate(requests)
        ]


def load_service(context: Context, defense: str | None, folder: str) -> Service:
    settings, config = load_settings(), context.model_yaml_config
    own = config["flowguard"]
    if settings.threads or own.get("share_cores", True):
        # Left alone, each worker takes every core, and together they crawl.
        torch.set_num_threads(settings.threads or max(1, _cores() // config["minWorkers"]))
    defense, gpu = defense or own["defense"], context.system_properties["gpu_id"]
    guard = Guard(
        Bundle.load(Path(context.system_properties["model_dir"], folder)),
        defense,
        own["on_flag"],
        benign=own.get("benign", ()),
        store=settings.open_store(),
        model=context.model_name,
        device=f"cuda:{gpu}" if gpu is not None and torch.cuda.is_available() else "cpu",
    )
    # Fail now, and not on a client's request, if the archive cannot run here.
    guard.warm_up()
    log = DecisionLog(
        settings.log,
        settings.log_megabytes,
        settings.log_files,
        model=context.model_name,
        version=context.manifest["model"]["modelVersion"],
        defense=defense,
        policy=own["on_flag"],
        fpr=guard.defense.settings.fpr,
    )
    export(meter := Meter(guard.defense.settings.fpr), context.model_name)
    return Service(guard, log, settings.identity() if guard.defense.needs_identity else None, meter)


def request_at(context: Context, index: int, fields: Fields) -> Request:
    # Form fields land among the headers, with dicts for values.
    pairs = context.get_all_request_header(index).items()
    headers = {name: value for name, value in pairs if isinstance(value, str)}
    # URL parameters and a form's plain text arrive as fields too, but with no content type.
    typed = {name for name, value in pairs if isinstance(value, dict) and value["content-type"]}
    content = {name: value for name, value in fields.items() if name in typed | {"body"}}
    return Request(context.get_request_id(index), headers, content or fields)


def sent(context: Context, index: int, response: Response) -> bytes:
    """Set one item's status, and give its body."""
    context.set_response_status(response.status, HTTPStatus(response.status).phrase, index)
    context.set_response_content_type(index, "application/json")
    return json.dumps(response.body).encode()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
