"""The files of both vector caches: named arrays, which are checked as they are read."""

import logging
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from embedsmith.storage import remove

log = logging.getLogger(__name__)


def shards_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*.npz"))


def can_write(folder: Path) -> bool:
    return os.access(next(path for path in (folder, *folder.absolute().parents) if path.exists()), os.W_OK)


@contextmanager
def dropped_if_damaged(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception:  # a flipped bit gives errors of a dozen kinds in zipfile and numpy
        log.warning("%s is damaged; its vectors are computed again.", path)
        remove(path)


def read_array(shard: zipfile.ZipFile, name: str) -> np.ndarray:
    """Unlike `np.load`, this always reads to the end, which is where zipfile compares the checksum."""
    with shard.open(f"{name}.npy") as file:
        array = np.lib.format.read_array(file, allow_pickle=False)
        if file.read(1):
            raise ValueError("the array is shorter than its file")
    return array
