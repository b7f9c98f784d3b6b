"""The same VGG16-BN with no guard and no FlowGuard: eager torch behind a plain BaseHandler."""

import inspect
import io
import json
import zipfile

import torch

from flowguard.victims import vgg
from flowguard.victims.stock import bare_network

HANDLER = """
import io
import numpy as np
import torch
from PIL import Image
from ts.torch_handler.base_handler import BaseHandler

class Plain(BaseHandler):
    def initialize(self, context):
        torch.set_num_threads(context.model_yaml_config["threads"])
        super().initialize(context)
        self.model.to(memory_format=torch.channels_last)

    def preprocess(self, data):
        images = [np.asarray(Image.open(io.BytesIO(row["body"])).convert("RGB")) for row in data]
        return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255

    def postprocess(self, logits):
        return [{"index": index} for index in logits.argmax(1).tolist()]
"""
MODEL = """
import vgg

class Model(vgg.VGG16):
    def __init__(self):
        super().__init__(3, 10)
"""


def baseline_archive(bundle, folder, workers, threads, batch, delay):
    version = f"{workers}-{threads}-{batch}-{delay}"
    config = {"minWorkers": workers, "maxWorkers": workers, "threads": threads}
    config |= {"batchSize": batch, "maxBatchDelay": delay}
    model = {"modelName": "m", "modelVersion": version, "handler": "plain.py"}
    model |= {"modelFile": "model.py", "serializedFile": "weights.pth", "configFile": "config.yaml"}
    manifest = {
        "runtime": "python",
        "archiverVersion": "0.12.0",
        "createdOn": "01/01/1980 00:00:00",
    }
    torch.save(
        bare_network(bundle.victim_section, bundle.schema).state_dict(), weights := io.BytesIO()
    )
    files = {
        "MAR-INF/MANIFEST.json": json.dumps(manifest | {"model": model}),
        "config.yaml": json.dumps(config),
        "plain.py": HANDLER,
        "model.py": MODEL,
        "vgg.py": inspect.getsource(vgg),
        "weights.pth": weights.getvalue(),
    }
    with zipfile.ZipFile(folder / f"{version}.mar", "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return folder / f"{version}.mar"
