"""Memory, state and swaps on the shipped bundle."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests
from PIL import Image
from support import encoded, post

from flowguard import Guard
from flowguard.archiver.management import Management
from flowguard.archiver.pack import pack
from flowguard.archiver.server import scratch_server
from flowguard.archiver.swap import swap
from flowguard.clients.sqlite_store import SqliteStore
from flowguard.eval.client import Endpoint


def peak_mb(server):
    pids = (worker["pid"] for worker in Management.of(server.workdir).version("m")["workers"])
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in pids)
    return max(int(re.search(r"VmHWM:\s+(\d+)", text)[1]) for text in statuses) * 1024 // 10**6


@pytest.mark.parametrize("name", ["flowguard", "flowguard-ode", "prada", "fdinet"])
def test_worker_memory(shipped, queries, tmp_path, name):
    with scratch_server(pack(shipped, name, name="m", out=tmp_path)) as server:
        key = server.workdir.settings().identity().issue("a")
        Endpoint(server.url("m"), server.token, batch=256).labels(queries[:512], [key] * 512)
        usual = peak_mb(server)
        largest = Image.new("RGBA", (5000, 5000), (9, 99, 199, 200))
        bodies = [
            encoded(largest),
            encoded(largest.crop((0, 0, 5000, 2500)), "WEBP", lossless=True, method=0),
            encoded(largest.convert("CMYK"), "JPEG", progressive=True, subsampling=0),
            encoded(Image.new("RGB", (7000, 7000)), "JPEG"),
        ]
        for body in bodies:
            assert post(server, "m", body, headers={"X-Client-Key": key}).status_code in (200, 403)
        print(f"\n{name}: peak {usual} MB a worker, {peak_mb(server)} MB after the largest images")


def test_state_after_100_000_identities(shipped, queries, tmp_path):
    store = SqliteStore(tmp_path / "state")
    guard, query = Guard(shipped, "prada", store=store), (0, queries[0].numpy().tobytes())
    for count in range(1, 100_001):
        guard.defense.judge_clients([query], [str(count)], guard.histories)
        if count in (20_000, 100_000):
            size = sum(path.stat().st_size for path in tmp_path.iterdir())
            print(f"\n{count:,} identities: {len(store.clients()):,} kept, {size / 1e6:.1f} MB")
    assert len(store.clients()) == store.max_clients


def test_five_rounds_of_swaps_under_eight_clients(shipped, queries, tmp_path):
    archives = [
        pack(shipped, name, name="m", out=tmp_path) for name in ("prada", "fdinet", "flowguard")
    ]
    bodies = [encoded(query.permute(1, 2, 0).numpy()) for query in queries[:40_000]]
    stop = threading.Event()
    with scratch_server(archives[-1]) as server, ThreadPoolExecutor(8) as pool:

        def client(number):
            headers = {"X-Client-Key": server.workdir.settings().identity().issue(str(number))}
            with requests.Session() as session:
                unstopped = (body for body in bodies[number::8] * 5 if not stop.is_set())
                return [
                    post(server, "m", b, headers=headers, session=session).status_code
                    for b in unstopped
                ]

        futures = [pool.submit(client, number) for number in range(8)]
        try:
            for archive in archives * 5:
                swap(archive, server.workdir.path, yes=True)
            assert not any(future.done() for future in futures)
        finally:
            stop.set()
        statuses = [status for future in futures for status in future.result()]
    lost = sum(status not in (200, 403) for status in statuses)
    print(f"\n15 swaps: {lost} of {len(statuses):,} requests lost")
    assert lost == 0
