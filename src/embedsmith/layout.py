"""Where the stages put things under an output folder."""

from dataclasses import dataclass
from pathlib import Path

from embedsmith.storage import STATE_DIR


@dataclass(frozen=True)
class Layout:
    root: Path

    @property
    def sdg(self) -> Path:
        return self.root / "stage0_sdg"

    @property
    def prep(self) -> Path:
        return self.root / "stage1_data_prep"

    @property
    def train_data(self) -> Path:
        return self.prep / "train_mined.automodel.json"

    @property
    def dev_data(self) -> Path:
        return self.prep / "val.json"

    @property
    def eval_data(self) -> Path:
        return self.prep / "eval_beir"

    @property
    def checkpoints(self) -> Path:
        return self.root / "stage2_finetune" / "checkpoints"

    @property
    def model(self) -> Path:
        return self.root / "model"

    @property
    def onnx(self) -> Path:
        return self.root / "onnx"

    @property
    def vectors(self) -> Path:
        return self.root / STATE_DIR / "vectors"
