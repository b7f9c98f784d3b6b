"""A user's own handler, with the guard between it and its model.

Each request goes through that handler alone. So its answer is the one that the original archive
gives to a lone request, and no request's content can fail or change another's.
"""

import logging
from copy import copy
from typing import Any

import torch
from ts.context import Context, RequestProcessor
from ts.model_loader import TsModelLoader
from ts.utils.util import PredictionException

from flowguard.bundle import WRAPPED_FOLDER
from flowguard.errors import FlowGuardError, RequestError
from flowguard.handlers.adapter import Fields, load_service, request_at, sent
from flowguard.serving.gate import Gate
from flowguard.serving.probe import Scale, measured_scale
from flowguard.serving.service import (
    NO_EXPLANATIONS,
    REJECTED,
    UNAVAILABLE,
    Response,
    decision_record,
)

UNREADABLE = RequestError("The model's handler could not process this request.")

logger = logging.getLogger(__name__)


class Wrapper:
    def __call__(self, data: list[Fields] | None, context: Context) -> list[Any] | None:
        if data is None:
            self._load(context)
            return None
        return [self._answer(context, index, fields) for index, fields in enumerate(data)]

    def _load(self, context: Context) -> None:
        self.service = load_service(context, None, WRAPPED_FOLDER)
        own, inner = context.model_yaml_config["flowguard"], copy(context)
        inner.manifest = context.manifest | {"model": own["original"]}
        self.manifest, (self.entry, holders) = inner.manifest, _initialised(inner)
        self.gate = Gate(guard := self.service.guard)
        for holder in holders:
            holder.model = self.gate.around(holder.model)

        def tensor_for(image: bytes) -> torch.Tensor:
            probe = copy(inner)
            probe.request_ids = {0: "probe"}
            probe.request_processor = [RequestProcessor({"body": {"content-type": "image/png"}})]
            return self.gate.intercept(lambda: self.entry([{"body": bytearray(image)}], probe))

        self.gate.scale = (
            Scale.of(own["mean"], own["std"])
            if own.get("mean")
            else measured_scale(tensor_for, guard.schema)
        )

    def _answer(self, context: Context, index: int, fields: Fields) -> Any:
        request = request_at(context, index, fields)
        if request.describes:
            return sent(context, index, Response(200, {"query": self.gate.guard.schema.public()}))
        self.gate.reset()
        answer, error = None, NO_EXPLANATIONS if request.asks_to("explain") else None
        try:
            answer = None if error else self._run(context, index, fields)
        except PredictionException as fault:
            error = RequestError(fault.message)
            error.status = fault.error_code
        except Exception as fault:
            if not self.gate.refusal:
                logger.warning("The wrapped handler failed: %.300r", fault)
            error = UNAVAILABLE if self.gate.decisions else UNREADABLE
        status = context.get_response_status(index)[0] or 200
        # The handler may have caught the refusal, or answered without its model, as from a cache.
        error = (
            self.gate.refusal
            or error
            or (None if self.gate.decisions or status >= 400 else UNAVAILABLE)
        )
        status = error.status if error else status
        records = [decision_record(decision, status) for decision in self.gate.decisions]
        if not records or error not in (None, REJECTED):
            records = [{"client": None, "status": status, "error": (error or UNREADABLE).code}]
        self.service.note(
            [{"request": request.id, "position": n} | r for n, r in enumerate(records)]
        )
        return sent(context, index, Response.of(error)) if error else answer

    def _run(self, context: Context, index: int, fields: Fields) -> Any:
        alone, processor = copy(context), context.request_processor[index]
        # BaseHandler would take these for TorchServe's own, and skip its model.
        for header in ("describe", "explain"):
            processor.get_request_properties().pop(header, None)
        alone.manifest, alone.request_processor = self.manifest, [processor]
        alone.request_ids = {0: context.get_request_id(index)}
        (answer,) = self.entry([fields], alone)
        return answer


def _initialised(context: Context) -> tuple[Any, list[Any]]:
    """The handler's entry point, found as TorchServe finds it, and whatever holds its model."""
    loader, name = TsModelLoader(), context.manifest["model"]["handler"]
    try:
        module, function = loader._load_handler_file(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        module, function = loader._load_default_handler(name), None
    entry, initialise = (
        loader._get_function_entry_point(module, function or "handle")
        if hasattr(module, function or "handle")
        else loader._get_class_entry_point(module)
    )
    initialise(context)
    candidates = (
        [entry.__self__] if hasattr(entry, "__self__") else [module, *vars(module).values()]
    )
    holders = [each for each in candidates if callable(getattr(each, "model", None))]
    if not holders:
        raise FlowGuardError(f"{name} keeps no callable in `self.model`, so it cannot be guarded.")
    return entry, holders
