"""A checkpoint folder in AutoModel's layout: which run it belongs to, what is in it, and its logs."""

import json
import logging
import shutil
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from embedsmith.errors import UserError
from embedsmith.hashing import digest, fingerprint
from embedsmith.models.source import follow_pointers, read_object
from embedsmith.storage import STATE_DIR, atomic, read_log, read_stored, remove, sync, write_json, writing

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
STATE_FILE = "optim/state.safetensors"

_LOGS = ("training.jsonl", "validation.jsonl")
_POINTERS = ("LATEST", "LOWEST_VAL")
_INPUTS = {
    "base_model_digest": "the model differs",
    "data_digest": "the data differs",
    "held_out_digest": "the held-out data differs",
}


class Checkpoints:
    """`origin` holds all that decides the trained weights, so its fingerprint tells runs apart."""

    def __init__(self, folder: Path, origin: dict[str, Any], keep: int | None = None) -> None:
        self.folder, self.origin, self.run, self.keep = folder, origin, fingerprint(origin), keep
        self._marker = folder / STATE_DIR / "run.json"

    def open(self, restore_from: str | None, replace: bool) -> Path | None:
        """Claim the folder and return the checkpoint to go on from. `replace` drops another run of ours."""
        marker = read_stored(self._marker, FORMAT_VERSION, run=str)
        foreign = [path for path in self.folder.glob("epoch_*_step_*") if path not in self.saved()]
        foreign += [
            path for name in (*_LOGS, *_POINTERS) if marker == {} and (path := self.folder / name).exists()
        ]
        if foreign:
            raise UserError(f"{foreign[0]} was not written by embedsmith. Choose another checkpoint_dir.")
        if restore_from and restore_from.upper() == "LATEST":
            restore_from = "LATEST" if self.saved() else None  # so that one command both starts and resumes
            if not restore_from:
                log.warning("%s holds no checkpoint to restore, so training starts afresh.", self.folder)
        if restore_from:
            start: Path | None = self._named(restore_from)
        else:
            start = self._own(marker["run"] if marker else None, replace)
        if start:
            _verify(start)
            self._go_on_from(start)
        with writing(self.folder):
            for leftover in self.folder.glob(".partial-*"):
                remove(leftover)
            if start is None:
                for name in _POINTERS:
                    self._clear_pointer(name)
                for path in self.saved():
                    self._delete(path)
            write_json(self._marker, {"version": FORMAT_VERSION, "run": self.run})
            self._cut_logs(progress_of(start)["step"] if start else -1)
            if start and start.parent == self.folder:
                self._point_at(start)
        return start

    def _own(self, owner: str | None, replace: bool) -> Path | None:
        """The newest checkpoint of the folder's last run, if that is this run.

        Another version may train differently, so its run is ours only where the choice is to refuse.
        """
        if not (saved := self.saved()):
            return None
        last = next((path for path in reversed(saved) if owner in (None, progress_of(path)["run"])), None)
        changes = self._changes(last or saved[-1])
        if last and not changes and (not replace or self._version_of(last) == self.origin.get("embedsmith")):
            return last
        if replace:
            return None
        raise UserError(
            f"{self.folder} holds a run with another model, data or settings"
            f"{f' ({changes})' if changes else ''}. Choose another checkpoint_dir, set restore_from=LATEST "
            "to go on from it anyway, or overwrite=true to delete it."
        )

    def _changes(self, checkpoint: Path) -> str:
        """How its run differs from this one, apart from the version and settings that only one knows."""
        if progress_of(checkpoint)["run"] == self.run:
            return ""
        if not (theirs := read_object(checkpoint / "origin.json")):
            return "origin.json is missing"
        ours = json.loads(json.dumps(self.origin, default=str))
        before, now = theirs.get("settings", {}), ours.get("settings", {})
        changes = [
            f"{key} was {json.dumps(before[key])}" for key in now if before.get(key, now[key]) != now[key]
        ]
        changes += [words for key, words in _INPUTS.items() if theirs.get(key) != ours.get(key)]
        return ", ".join(changes)

    def _version_of(self, checkpoint: Path) -> str | None:
        if progress_of(checkpoint)["run"] == self.run:
            return self.origin.get("embedsmith")
        return read_object(checkpoint / "origin.json").get("embedsmith")

    def _go_on_from(self, start: Path) -> None:
        if changes := self._changes(start):
            log.warning(
                "%s comes from other data or settings (%s). Going on from it, as restore_from asks.",
                start,
                changes,
            )
            return
        if (version := self._version_of(start)) != self.origin.get("embedsmith"):
            log.warning(
                "%s was written by embedsmith %s. Going on from it with this version.", start, version
            )
        self.run = progress_of(start)["run"]

    def save(self, epoch: int, step: int, losses: dict[str, float], write: Callable[[Path], None]) -> None:
        """`write` fills the new folder, which appears whole or not at all. The older ones stay for now."""
        path = self.folder / f"epoch_{epoch}_step_{step}"
        with writing(self.folder):
            sync(*(self.folder / name for name in _LOGS if (self.folder / name).exists()))
            with atomic(path) as partial:
                write(partial)
                write_json(partial / "losses.json", losses)
                weights = sorted(partial.rglob("*.safetensors"))
                digests = {file.relative_to(partial).as_posix(): digest(file) for file in weights}
                values = {"run": self.run, "step": step, "keep": self.keep, "digests": digests}
                write_json(partial / "progress.json", {"version": FORMAT_VERSION, **values})
                if path.exists():
                    self._delete(path)
            self._point_at(path)
        log.info("Saved %s", path)

    def prune(self, good_step: int) -> None:
        """Delete the checkpoints that the latest makes needless, if the weights after `good_step` work."""
        latest = follow_pointers(self.folder / "LATEST").resolve()
        if not latest.exists() or (values := progress_of(latest))["step"] > good_step:
            return
        kept = {latest.name, *(path.name for path in filter(None, [self._best()]))}
        with writing(self.folder):
            for old in self.saved()[: -values["keep"]] if values.get("keep") else ():
                if old.name not in kept:
                    self._delete(old)

    def record(self, name: str, values: dict[str, Any]) -> None:
        now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        with writing(self.folder), (self.folder / f"{name}.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps({**values, "timestamp": now}) + "\n")

    def history(self, name: str) -> list[dict[str, Any]]:
        return read_log(self.folder / f"{name}.jsonl")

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

    def _best(self) -> Path | None:
        losses = {}
        for path in self.saved():
            with suppress(UserError, KeyError):
                losses[path] = read_object(path / "losses.json")["val_loss"]
        return min(losses, key=losses.__getitem__, default=None)

    def _point_at(self, latest: Path) -> None:
        self._point("LATEST", latest)
        if best := self._best():
            self._point("LOWEST_VAL", best)

    def _point(self, name: str, target: Path) -> None:
        link = self.folder / f".{name}"
        link.unlink(missing_ok=True)
        try:
            link.symlink_to(target.name, target_is_directory=True)
            link.replace(self.folder / name)
        except OSError:  # a file system without links
            (self.folder / name).unlink(missing_ok=True)
            with atomic(self.folder / f"{name}.txt") as partial:
                partial.write_text(target.name, encoding="utf-8")


def progress_of(checkpoint: Path) -> dict[str, Any]:
    """The run that wrote a checkpoint, and the last step in it."""
    if not (values := read_stored(checkpoint / "progress.json", FORMAT_VERSION, run=str, step=int)):
        raise _damaged(checkpoint, "progress.json")
    return values


def _verify(checkpoint: Path) -> None:
    """The checkpoints of embedsmith 0.1 have no digests."""
    for name, expected in progress_of(checkpoint).get("digests", {}).items():
        if not (checkpoint / name).is_file() or digest(checkpoint / name) != expected:
            raise _damaged(checkpoint, name)


def _damaged(checkpoint: Path, name: str) -> UserError:
    return UserError(
        f"{checkpoint / name} is damaged. Delete or move {checkpoint}, and training goes on from the "
        "checkpoint before it, or starts afresh."
    )
