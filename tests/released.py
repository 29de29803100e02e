"""What released versions stored, in samples/. Weights are not kept: they are drawn again from their names."""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np

SAMPLES = Path(__file__).parent / "samples"
QUESTION = "honey hive swarm"


def write_weights(path, shapes):
    """A safetensors file by hand, so that no library's version changes a byte of it."""
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, shape in sorted(shapes.items()):
        values = np.random.RandomState(zlib.crc32(f"{path.parent.name} {name}".encode())).normal(
            0, 0.1, shape
        )
        if name.startswith(("exp_avg_sq/", "step/")):
            values = np.ones(shape)
        block = np.asarray(values + name.endswith("LayerNorm.weight"), "<f4").tobytes()
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data) + len(block)]}
        data += block
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def unpack(version, folder):
    """Copy a version's samples to `folder`, with their weights. Returns what that version computed."""
    shutil.copytree(SAMPLES / version, folder, symlinks=True)
    for name, shapes in json.loads((folder / "shapes.json").read_bytes()).items():
        write_weights(folder / name, shapes)
    return json.loads((folder / "expected.json").read_bytes())
