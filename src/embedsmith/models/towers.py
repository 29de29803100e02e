"""A model whose queries are tuned while its passage vectors stay the base model's."""

import shutil
from pathlib import Path

from embedsmith.models.embedder import Embedder
from embedsmith.models.folder import write_router
from embedsmith.models.source import TOWERS


def save_two_towers(tuned: Path, base: Embedder, folder: Path) -> None:
    """`base` is the model as training loaded it, in fp32, and `tuned` the folder that training saved."""
    shutil.copytree(tuned, folder / TOWERS["query"])
    base.save(folder / TOWERS["passage"])
    write_router(folder)
