"""`export.json`: what an export was made from, how to tokenize for it, and which of its files passed."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from embedsmith.artifacts import settle
from embedsmith.errors import UserError
from embedsmith.models.tokenizing import Encoded, TextTokenizer
from embedsmith.records import Role
from embedsmith.storage import read_stored, write_json

FILE = "export.json"
ENGINE_FILE = "tensorrt/model.plan"
VERSION = 2  # 2 adds two towers; any other export is written as 1


@dataclass
class Variant:
    """One file, and the outcome of its check."""

    file: str
    precision: str
    tolerance: float
    measures: dict[str, Any] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    tokens_per_second: float = 0.0
    digests: dict[str, str] = field(default_factory=dict)  # of the file and of its external weights


@dataclass
class Manifest:
    source: str  # a Hub name, or a folder relative to the export
    source_digest: str
    changes: dict[str, Any]  # where the export was told to differ from its source
    tokenizer: dict[str, Any]
    dimension: int
    score_spread: float  # what a reranker's errors are measured against
    probes: list[list[float]]  # the checkpoint's results for `probe_texts`
    variants: dict[str, Variant]
    torch_tokens_per_second: dict[str, float]  # by device type
    two_towers: bool = False

    def write(self, folder: Path) -> None:
        values = {key: value for key, value in asdict(self).items() if key != "two_towers" or value}
        write_json(folder / FILE, {"version": VERSION if self.two_towers else 1, **values})

    @classmethod
    def read(cls, folder: Path) -> Self:
        settle(folder)
        values: Any = read_stored(folder / FILE, VERSION) or {}
        try:
            del values["version"]
            variants = {name: Variant(**each) for name, each in values["variants"].items()}
            return cls(**values | {"variants": variants})
        except (KeyError, TypeError, AttributeError):
            raise UserError(f"{folder / FILE} is damaged or not valid. Run the export again.") from None

    def load_tokenizer(self, folder: Path) -> TextTokenizer:
        try:
            return TextTokenizer.restore(folder / "tokenizer", self.tokenizer)
        except Exception as error:  # the tokenizers library raises nothing narrower
            raise UserError(f"Cannot load {folder / 'tokenizer'} ({error}). Run the export again.") from None


def files_by_role(file: str, two_towers: bool) -> dict[Role, str]:
    """A variant's file reads passages, and queries too unless a second one does."""
    for_queries = Path(file).with_name(f"query_{Path(file).name}").as_posix()
    return {"passage": file, "query": for_queries} if two_towers else {"passage": file}


def probe_texts(tokenizer: TextTokenizer, repeats: int = 12) -> list[Encoded]:
    """Fixed texts from the shortest on. None is the user's, as an export may be given away."""
    query = "How often should the filter be changed?"
    passage = "Change the filter every 3 months, or sooner if the pump runs loud. Rinse it in cold water. "
    passages = ["", passage, passage * repeats]
    length = min(tokenizer.spec.passage_max_length, 1024)
    if tokenizer.spec.kind == "reranker":
        return tokenizer.pairs([(query, text) for text in passages], length)
    return tokenizer.texts([query], "query") + tokenizer.texts(passages, "passage", length)


def errors(found: np.ndarray, expected: np.ndarray, score_spread: float) -> np.ndarray:
    """Each text's distance, as a share of its vector's length or of the spread of a reranker's scores."""
    distances = np.linalg.norm(found - expected, axis=1)
    scale = score_spread or np.maximum(np.linalg.norm(expected, axis=1), 1e-12)
    return np.nan_to_num(distances / scale, nan=1e9, posinf=1e9)
