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
from flowguard.serving.decision_log import DecisionLog
from flowguard.serving.service import Request, Response, Service
from flowguard.serving.settings import load_settings


class Handler:
    """TorchServe calls it once with no data, to load, and then with each batch."""

    def __init__(self, defense: str) -> None:
        self.defense = defense

    def __call__(self, data: list[dict[str, Any]] | None, context: Context) -> list[bytes] | None:
        if data is None:
            self.service = self._load(context)
            return None
        requests = [_request(context, index, fields) for index, fields in enumerate(data)]
        # A real describe call is an empty item. Any client can forge one, so its answer is public.
        describing = [request.asks_to("describe") and not request.fields for request in requests]
        queries = [request for request, only in zip(requests, describing, strict=True) if not only]
        answers = iter(self.service.respond(queries))
        bodies = []
        for index, only in enumerate(describing):
            response = self._description() if only else next(answers)
            context.set_response_status(response.status, HTTPStatus(response.status).phrase, index)
            context.set_response_content_type(index, "application/json")
            bodies.append(json.dumps(response.body).encode())
        return bodies

    def _description(self) -> Response:
        return Response(200, {"query": self.service.guard.schema.model_dump()})

    def _load(self, context: Context) -> Service:
        config, settings = context.model_yaml_config, load_settings()
        # Left alone, each worker takes every core, and together they crawl.
        torch.set_num_threads(settings.threads or max(1, _cores() // config["minWorkers"]))
        policy = config["flowguard"]["on_flag"]
        guard = Guard(
            Bundle.load(Path(context.system_properties["model_dir"], "bundle")),
            self.defense,
            policy,
            store=settings.open_store(),
            model=context.model_name,
        )
        # Fail now, and not on a client's request, if the archive cannot run here.
        guard.warm_up()
        log = DecisionLog(
            settings.log,
            model=context.model_name,
            version=context.manifest["model"]["modelVersion"],
            defense=self.defense,
            policy=policy,
        )
        return Service(guard, log, settings.identity() if guard.defense.needs_identity else None)


def _request(context: Context, index: int, fields: dict[str, Any]) -> Request:
    # Form fields land among the headers, with dicts for values.
    pairs = context.get_all_request_header(index).items()
    headers = {name: value for name, value in pairs if isinstance(value, str)}
    # URL parameters and a form's plain text arrive as fields too, but with no content type.
    typed = {name for name, value in pairs if isinstance(value, dict) and value["content-type"]}
    content = {name: value for name, value in fields.items() if name in typed | {"body"}}
    return Request(context.get_request_id(index), headers, content or fields)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
