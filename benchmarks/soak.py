"""Twenty minutes of mixed traffic, swaps and killed workers: `make soak`."""

import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import requests
import torch
from fuzzing import fuzzed, image_bodies
from support import encoded, fakes, post

from flowguard.archiver.management import Management
from flowguard.archiver.pack import pack
from flowguard.archiver.server import serve
from flowguard.archiver.swap import swap
from flowguard.serving.decision_log import read_all

MINUTES, CLIENTS, PAUSE = 20, 32, 0.4
# Swaps replace the workers, so they stop halfway. One worker then lives long enough to leak.
CALM = MINUTES // 2


def test_soak(shipped, queries, tmp_path):
    images = queries[:2000].permute(0, 2, 3, 1).numpy()
    labels = (
        torch.cat([shipped.victim.logits(p) for p in queries[:2000].split(32)]).argmax(1).tolist()
    )
    cases = [("honest", encoded(image), label) for image, label in zip(images, labels, strict=True)]
    cases += [("synthetic", encoded(image), None) for image in fakes("noise", 600, (3, 32, 32))]
    cases += [("malformed", body, None) for body, _ in fuzzed(image_bodies(images[0])[:3], 400, 0)]
    archives = [pack(shipped, name, name="m", out=tmp_path) for name in ("fdinet", "flowguard")]
    (tmp_path / "flowguard.toml").write_text("log_megabytes = 5")
    stop, kills, memory = threading.Event(), [], []

    def client(number):
        rng, sent = random.Random(number), []
        headers = {"X-Client-Key": server.workdir.settings().identity().issue(str(number))}
        with requests.Session() as session:
            while not stop.wait(rng.expovariate(1 / PAUSE)):
                (kind, body, label), began = rng.choice(cases), time.monotonic()
                r = post(server, "m", body, headers=headers, session=session)
                ids = r.headers.get("x-request-id"), r.json().get("index")
                sent.append((kind, label, r.status_code, *ids, began, time.monotonic()))
        return sent

    with serve(archives[1:], tmp_path) as server, ThreadPoolExecutor(CLIENTS) as pool:
        clients, start = [pool.submit(client, n) for n in range(CLIENTS)], time.monotonic()
        try:
            for minute in range(MINUTES):
                if minute < CALM:
                    swap(archives[minute % 2], tmp_path, yes=True)
                workers = sorted(
                    Management.of(server.workdir).version("m")["workers"], key=lambda w: w["id"]
                )
                os.kill(workers[0]["pid"], signal.SIGKILL)
                kills.append(time.monotonic())
                time.sleep(max(0, start + 60 * (minute + 1) - time.monotonic()))
                pids = server.process.pid, workers[1]["pid"]
                memory.append([psutil.Process(pid).memory_info().rss // 10**6 for pid in pids])
        finally:
            stop.set()
        sent = [row for each in clients for row in each.result()]
    logged = {record["request"]: record for record in read_all(tmp_path / "decisions.jsonl")}
    failed = [(began, ended) for _, _, status, _, _, began, ended in sent if status >= 500]
    late = [min(began - kill for kill in kills if kill <= ended) for began, ended in failed]
    print(f"\n{len(sent):,} requests: {Counter((row[0], row[2]) for row in sent)}")
    print(
        f"{len(kills)} kills failed {len(failed)}, begun up to {max(late, default=0):.2f} s later"
    )
    print(f"MB of the front end and of a worker, by minute from {CALM + 1}: {memory[CALM:]}")
    for kind, label, status, request, index, *_ in sent:
        if status == 200:
            assert (logged[request]["flagged"], logged[request]["index"]) == (False, index)
            assert kind != "honest" or index == label
    assert max(late, default=0) < 1
