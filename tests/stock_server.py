"""A user's own archive and TorchServe, made with TorchServe's tools and none of FlowGuard's."""

import json
import os
import signal
import subprocess
import sys
import time
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import requests

from flowguard.archiver.server import free_ports

HANDLER = """
import io
import numpy as np
import torch
from PIL import Image
from ts.torch_handler.base_handler import BaseHandler

class TopFive(BaseHandler):
    def preprocess(self, data):
        return torch.stack([self.tensor(row.get("data") or row.get("body")) for row in data])

    def tensor(self, body):
        if isinstance(body, list):
            return torch.FloatTensor(body)
        image = Image.open(io.BytesIO(body)).convert("RGB")
        image = image.resize([int(256 * side / min(image.size)) for side in image.size], 2)
        left, top = (round((side - 224) / 2) for side in image.size)
        x = torch.tensor(np.array(image.crop((left, top, left + 224, top + 224)))) / 255
        return ((x - torch.tensor([0.485, 0.456, 0.406])) / 0.225).permute(2, 0, 1)

    def postprocess(self, logits):
        top = logits.softmax(1).topk(5)
        return [dict(zip(i, p)) for i, p in zip(top.indices.tolist(), top.values.tolist())]
"""


def own_archive(path, weights, handler="top_five.py"):
    model = {
        "modelName": "own",
        "modelVersion": "1.0",
        "handler": handler,
        "serializedFile": "m.pt",
    }
    manifest = {
        "runtime": "python",
        "archiverVersion": "0.12.0",
        "createdOn": "01/01/2024 00:00:00",
    }
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("MAR-INF/MANIFEST.json", json.dumps(manifest | {"model": model}))
        archive.writestr("top_five.py", HANDLER)
        archive.write(weights, "m.pt")
    return path


@contextmanager
def torchserve(folder, models, python=sys.executable):
    port, scripts = free_ports(), Path(python).parent
    names = ("inference_address", "management_address", "metrics_address")
    lines = [f"{name}=http://127.0.0.1:{port + n}" for n, name in enumerate(names)]
    lines += [f"grpc_inference_port={port + 3}", f"grpc_management_port={port + 4}"]
    (folder / "config.properties").write_text("\n".join([*lines, "default_workers_per_model=1"]))
    (scratch := folder / "t").mkdir()
    options = "--start --foreground --ncs --enable-model-api --ts-config config.properties"
    process = subprocess.Popen(
        [scripts / "torchserve", *options.split(), "--model-store", "store", "--models", *models],
        cwd=folder,
        env=os.environ | {"TMPDIR": str(scratch), "TEMP": str(scratch)},
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        for _ in range(600):
            time.sleep(0.1)
            with suppress(OSError, ValueError):
                token = json.loads((folder / "key_file.json").read_text())["inference"]["key"]
                requests.get(f"http://127.0.0.1:{port}/ping", timeout=5)
                break
        base = f"http://127.0.0.1:{port}/predictions"
        yield SimpleNamespace(port=port, token=token, url=lambda model: f"{base}/{model}")
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
