"""The default guard beside `none`, through each interface, on one image and on many."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests
from support import command, encoded, post

from flowguard import Guard
from flowguard.archiver.pack import pack
from flowguard.archiver.server import scratch_server

pytestmark = pytest.mark.parametrize("defense", ["none", "flowguard"], scope="module")


@pytest.fixture(scope="module")
def images(queries):
    return queries[:2000].permute(0, 2, 3, 1).numpy()


@pytest.mark.parametrize(("count", "rounds"), [(1, 30), (2000, 1)])
def test_python(benchmark, shipped, images, defense, count, rounds):
    benchmark.group = f"Python, {count}"
    decisions = benchmark.pedantic(Guard(shipped, defense).check, (images[:count],), rounds=rounds)
    assert len(decisions) == count


@pytest.mark.parametrize("count", [1, 2000])
def test_score(benchmark, images, tmp_path, defense, count):
    benchmark.group = f"flowguard score, {count}"
    np.save(tmp_path / "x.npy", images[:count])
    done = benchmark.pedantic(
        command, ("score", "cifar10", tmp_path / "x.npy", "--defense", defense)
    )
    assert done.stdout.count("\n") == count + 1


@pytest.fixture(scope="module")
def server(shipped, defense, tmp_path_factory):
    with scratch_server(
        pack(shipped, defense, name="m", out=tmp_path_factory.mktemp("m"))
    ) as running:
        yield running


@pytest.mark.parametrize(("count", "clients", "rounds"), [(1, 1, 100), (2000, 32, 1)])
def test_rest(benchmark, server, images, count, clients, rounds):
    benchmark.group = f"REST, {count} from {clients} client(s), one image a request"
    bodies = [encoded(image) for image in images[:count]]
    sessions = [requests.Session() for _ in range(clients)]

    def client(number):
        sent = (
            post(server, "m", body, session=sessions[number]) for body in bodies[number::clients]
        )
        return {response.status_code for response in sent}

    with ThreadPoolExecutor(clients) as pool:
        statuses = benchmark.pedantic(
            lambda: set().union(*pool.map(client, range(clients))), rounds=rounds
        )
    assert statuses <= {200, 403}
