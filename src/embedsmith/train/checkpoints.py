"""A checkpoint folder in AutoModel's layout: which run it belongs to, what is in it, and its logs."""

import json
import logging
import shutil
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from embedsmith.artifacts import STATE_DIR, atomic, fingerprint, write_json
from embedsmith.errors import UserError
from embedsmith.models.source import follow_pointers, read_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
STATE_FILE = "optim/state.safetensors"

_LOGS = ("training.jsonl", "validation.jsonl")
_POINTERS = ("LATEST", "LOWEST_VAL")


class Checkpoints:
    """`origin` holds all that decides the trained weights, so its fingerprint tells runs apart."""

    def __init__(self, folder: Path, origin: dict[str, Any], keep: int | None = None) -> None:
        self.folder, self.origin, self.run, self.keep = folder, origin, fingerprint(origin), keep
        self._marker = folder / STATE_DIR / "run.json"

    def open(self, restore_from: str | None, replace: bool) -> Path | None:
        """Claim the folder and return the checkpoint to go on from. `replace` drops another run of ours."""
        owner = read_json(self._marker).get("run")
        foreign = [path for path in self.folder.glob("epoch_*_step_*") if path not in self.saved()]
        foreign += [
            path for name in (*_LOGS, *_POINTERS) if not owner and (path := self.folder / name).exists()
        ]
        if foreign:
            raise UserError(f"{foreign[0]} was not written by embedsmith. Choose another checkpoint_dir.")
        start = None
        if restore_from and restore_from.upper() == "LATEST":
            restore_from = "LATEST" if self.saved() else None  # so that one command both starts and resumes
            if not restore_from:
                log.warning("%s holds no checkpoint to restore, so training starts afresh.", self.folder)
        if restore_from:
            start = self._named(restore_from)
            if progress_of(start)["run"] != self.run:
                log.warning(
                    "%s comes from other data or settings. Going on from it, as restore_from asks.", start
                )
        elif owner == self.run:
            start = next(
                (path for path in reversed(self.saved()) if progress_of(path)["run"] == self.run), None
            )
        elif self.saved() and not replace:
            raise UserError(
                f"{self.folder} holds a run with another model, data or settings. Choose another "
                "checkpoint_dir, set restore_from=LATEST to go on from it anyway, or overwrite=true to "
                "delete it."
            )
        if start is None:
            for path in self.saved():
                self._delete(path)
            for name in _POINTERS:
                self._clear_pointer(name)
        for leftover in self.folder.glob(".partial-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        write_json(self._marker, {"version": FORMAT_VERSION, "run": self.run})
        self._cut_logs(progress_of(start)["step"] if start else -1)
        if start and start.parent == self.folder:
            self._point("LATEST", start)
        return start

    def save(self, epoch: int, step: int, losses: dict[str, float], write: Callable[[Path], None]) -> None:
        """`write` fills the new folder, which appears whole or not at all."""
        path = self.folder / f"epoch_{epoch}_step_{step}"
        with atomic(path) as partial:
            write(partial)
            write_json(partial / "losses.json", losses)
            write_json(partial / "progress.json", {"version": FORMAT_VERSION, "run": self.run, "step": step})
            if path.exists():
                self._delete(path)
        self._point("LATEST", path)
        scored = {each: read_json(each / "losses.json").get("val_loss") for each in self.saved()}
        best = min(
            (each for each in scored if scored[each] is not None), key=scored.__getitem__, default=None
        )
        if best:
            self._point("LOWEST_VAL", best)
        for old in self.saved()[: -self.keep] if self.keep else ():
            if old not in (path, best):
                self._delete(old)
        log.info("Saved %s", path)

    def record(self, name: str, values: dict[str, Any]) -> None:
        now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        with (self.folder / f"{name}.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps({**values, "timestamp": now}) + "\n")

    def history(self, name: str) -> list[dict[str, Any]]:
        path = self.folder / f"{name}.jsonl"
        lines = path.read_text(encoding="utf-8").splitlines(keepends=True) if path.exists() else []
        return [json.loads(line) for line in lines if line.endswith("\n")]  # a kill can leave half a line

    def saved(self) -> list[Path]:
        """Our checkpoints, oldest first."""
        ours = [path.parent for path in self.folder.glob("epoch_*_step_*/progress.json")]
        return sorted(
            ours, key=lambda path: (progress_of(path)["run"] == self.run, progress_of(path)["step"])
        )

    def _named(self, name: str) -> Path:
        if name == "LATEST" and self.saved() and not follow_pointers(self.folder / name).exists():
            return self.saved()[-1]
        for path in map(follow_pointers, (self.folder / name, Path(name).expanduser())):
            if (path / STATE_FILE).is_file():
                inside = path.resolve().parent == self.folder.resolve()
                return self.folder / path.resolve().name if inside else path
        raise UserError(
            f"restore_from: '{name}' is not an embedsmith checkpoint, in {self.folder} or as a path. "
            "To start from the weights of any saved model, name it as the model to train."
        )

    def _cut_logs(self, last_step: int) -> None:
        for name in _LOGS:
            if (self.folder / name).exists():
                kept = [row for row in self.history(Path(name).stem) if row["step"] <= last_step]
                with atomic(self.folder / name) as partial:
                    partial.write_text("".join(json.dumps(row) + "\n" for row in kept), encoding="utf-8")

    def _delete(self, path: Path) -> None:
        shutil.rmtree(path.rename(path.with_name(f".partial-old-{path.name}")))

    def _clear_pointer(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)
        (self.folder / f"{name}.txt").unlink(missing_ok=True)

    def _point(self, name: str, target: Path) -> None:
        link = self.folder / f".{name}"
        link.unlink(missing_ok=True)
        try:
            link.symlink_to(target.name, target_is_directory=True)
            link.replace(self.folder / name)
        except OSError:  # a file system without links
            with atomic(self.folder / f"{name}.txt") as partial:
                partial.write_text(target.name, encoding="utf-8")


def progress_of(checkpoint: Path) -> dict[str, Any]:
    """The run that wrote a checkpoint, and the last step in it."""
    values = read_json(checkpoint / "progress.json")
    if values.get("version") != FORMAT_VERSION:
        raise UserError(
            f"{checkpoint} is damaged or from a newer embedsmith. Delete it, or upgrade embedsmith."
        )
    return values
