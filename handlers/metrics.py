"""Hand the guard's counters to TorchServe, which serves them to Prometheus."""

import logging
import socket
import threading
import time

from flowguard.serving.meter import Meter

# TorchServe's front end parses a line for each emission. One for each query would cost a tenth
# of the guard's own time.
SECONDS = 0.25

logger = logging.getLogger(__name__)


def export(meter: Meter, model: str) -> None:
    """From now until the worker ends."""
    threading.Thread(target=_emit, args=(meter, model, socket.gethostname()), daemon=True).start()


def _emit(meter: Meter, model: str, host: str) -> None:
    while True:
        for (name, label), gain in meter.drained().items():
            labels = ",".join(map(":".join, [("model", model), *([label] if label else [])]))
            line = f"flowguard_{name}_total.Count:{gain:f}|#{labels}|#type:COUNTER"
            logger.info("[METRICS]%s|#hostname:%s,%d", line, host, time.time())
        time.sleep(SECONDS)
