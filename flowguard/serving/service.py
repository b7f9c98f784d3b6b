"""The REST contract, apart from any server: a batch of requests in, one response each out."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from flowguard.clients.identity import Keys, TrustedHeader
from flowguard.errors import RejectedError, RequestError, StoreError, UnavailableError
from flowguard.guard import Decision, Guard
from flowguard.queries.bodies import read_body
from flowguard.serving.decision_log import DecisionLog, Record
from flowguard.serving.meter import Meter

logger = logging.getLogger(__name__)

REJECTED = RejectedError("This query does not look like legitimate traffic.")
NO_EXPLANATIONS = RequestError("This model gives no explanations.")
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

    @property
    def describes(self) -> bool:
        """A real describe call is an empty item. Any client can forge one: answer as if public."""
        return not self.fields and self.asks_to("describe")


@dataclass(frozen=True)
class Response:
    status: int
    body: dict[str, object]

    @classmethod
    def of(cls, error: RequestError) -> "Response":
        return cls(error.status, {"error": {"code": error.code, "message": str(error)}})


def decision_record(decision: Decision, status: int, client: str | None = None) -> Record:
    score = decision.score if math.isfinite(decision.score) else None
    return {"client": client, "status": status, **vars(decision), "score": score}


@dataclass
class Item:
    """One query on its way. It is unavailable until a verdict or another error says otherwise."""

    query: np.ndarray | None = None
    client: str = ""
    outcome: Decision | RequestError = UNAVAILABLE

    def response(self) -> Response:
        if isinstance(self.outcome, Decision) and self.outcome.label is not None:
            return Response(200, {"label": self.outcome.label, "index": self.outcome.index})
        error = REJECTED if isinstance(self.outcome, Decision) else self.outcome
        return Response.of(error)

    def record(self) -> Record:
        client, outcome = self.client or None, self.outcome
        if isinstance(outcome, RequestError):
            return {"client": client, "status": outcome.status, "error": outcome.code}
        return decision_record(outcome, REJECTED.status if outcome.label is None else 200, client)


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
    meter: Meter | None = None

    def respond(self, requests: Sequence[Request]) -> list[Response]:
        """No request's content, however bad, changes another's response."""
        jobs = [self._read(request) for request in requests]
        waiting = [item for job in jobs for item in job.items if item.query is not None]
        try:
            for start in range(0, len(waiting), size := self.guard.schema.batch):
                self._judge(waiting[start : start + size])
        except StoreError as error:
            logger.error("%s", error)
        self._log(requests, jobs)
        return [job.response() for job in jobs]

    def _read(self, request: Request) -> Job:
        try:
            if request.asks_to("explain"):
                return Job([Item(outcome=NO_EXPLANATIONS)])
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
            queries = np.stack([item.query for item in items if item.query is not None])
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
        self.note(records)

    def note(self, records: list[Record]) -> None:
        """Log and count them."""
        logged = self.log.offer(records)
        if self.meter:
            self.meter.count(records, logged, self.guard.seconds)
            self.guard.seconds.clear()
