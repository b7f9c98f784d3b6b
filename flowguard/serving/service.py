"""The REST contract, apart from any server: a batch of requests in, one response each out."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from flowguard.clients.identity import Keys, TrustedHeader
from flowguard.defenses.contract import BATCH
from flowguard.errors import RejectedError, RequestError, StoreError, UnavailableError
from flowguard.guard import Decision, Guard
from flowguard.queries.bodies import read_body
from flowguard.serving.decision_log import DecisionLog, Record

logger = logging.getLogger(__name__)

REJECTED = RejectedError("This query does not look like legitimate traffic.")
UNAVAILABLE = UnavailableError("The query could not be checked, so it was not answered. Try again.")


@dataclass(frozen=True)
class Request:
    """`fields` holds the raw body, or each part of a form."""

    id: str
    headers: Mapping[str, str]
    fields: Mapping[str, object]

    def asks_to(self, action: str) -> bool:
        pairs = ((name.lower(), value.lower()) for name, value in self.headers.items())
        return (action, "true") in pairs


@dataclass(frozen=True)
class Response:
    status: int
    body: dict[str, object]


@dataclass
class Item:
    """One query on its way. It is unavailable until a verdict or another error says otherwise."""

    pixels: np.ndarray | None = None
    client: str = ""
    outcome: Decision | RequestError = UNAVAILABLE

    def response(self) -> Response:
        if isinstance(self.outcome, Decision) and self.outcome.label is not None:
            return Response(200, {"label": self.outcome.label, "index": self.outcome.index})
        error = REJECTED if isinstance(self.outcome, Decision) else self.outcome
        return Response(error.status, {"error": {"code": error.code, "message": str(error)}})

    def record(self) -> Record:
        record: Record = {"client": self.client or None, "status": self.response().status}
        if isinstance(self.outcome, RequestError):
            return record | {"error": self.outcome.code}
        score = self.outcome.score
        return record | vars(self.outcome) | {"score": score if math.isfinite(score) else None}


@dataclass
class Job:
    """One request's queries."""

    items: list[Item] = field(default_factory=list)
    many: bool = False

    def response(self) -> Response:
        responses = [item.response() for item in self.items]
        if not self.many:
            return responses[0]
        # A gateway retries on the status, so an outage must not hide inside a 200.
        if all(response.status == UNAVAILABLE.status for response in responses):
            return responses[0]
        return Response(200, {"predictions": [response.body for response in responses]})


@dataclass(frozen=True)
class Service:
    """`identity` is None for a defense that needs none."""

    guard: Guard
    log: DecisionLog
    identity: Keys | TrustedHeader | None = None

    def respond(self, requests: Sequence[Request]) -> list[Response]:
        """No request's content, however bad, changes another's response."""
        jobs = [self._read(request) for request in requests]
        waiting = [item for job in jobs for item in job.items if item.pixels is not None]
        try:
            for start in range(0, len(waiting), BATCH):
                self._judge(waiting[start : start + BATCH])
        except StoreError as error:
            logger.error("%s", error)
        self._log(requests, jobs)
        return [job.response() for job in jobs]

    def _read(self, request: Request) -> Job:
        try:
            if request.asks_to("explain"):
                raise RequestError("This model gives no explanations.")
            client = self.identity.identify(request.headers) if self.identity else ""
            body = read_body(request.fields, self.guard.schema)
        except RequestError as error:
            return Job([Item(outcome=error)])
        except Exception:
            logger.exception("A request could not be decoded.")
            return Job([Item(outcome=RequestError("The request could not be decoded."))])
        items = [
            Item(None, client, query) if isinstance(query, RequestError) else Item(query, client)
            for query in body.queries
        ]
        return Job(items, body.many)

    def _judge(self, items: list[Item]) -> None:
        try:
            queries = np.stack([item.pixels for item in items if item.pixels is not None])
            decisions = self.guard.decide(
                torch.from_numpy(queries), [item.client for item in items]
            )
        except StoreError:
            raise
        except Exception:
            logger.exception("The guard failed on a batch of %d.", len(items))
            # Judged alone, only the query at fault goes unanswered.
            for item in items if len(items) > 1 else ():
                self._judge([item])
            return
        for item, decision in zip(items, decisions, strict=True):
            item.outcome = decision

    def _log(self, requests: Sequence[Request], jobs: list[Job]) -> None:
        records = [
            {"request": request.id, "position": position} | item.record()
            for request, job in zip(requests, jobs, strict=True)
            for position, item in enumerate(job.items)
        ]
        try:
            self.log.append(records)
        except OSError as error:
            # These queries were checked, so a full disk need not take the model down too.
            logger.error("The decision log cannot be written: %s", error)
