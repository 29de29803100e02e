"""A stage's output: reused while its inputs are the same, and replacing only files that the stage wrote."""

import logging
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from embedsmith import distributed
from embedsmith.errors import UserError
from embedsmith.hashing import digest, files_under, fingerprint
from embedsmith.storage import STATE_DIR, exclusive, read_stored, remove, sync, write_json, writing
from embedsmith.version import __version__

log = logging.getLogger(__name__)

MANIFEST_VERSION = 1

Summary = dict[str, Any]


class Output:
    """The files and subfolders `names` that one stage writes in `folder`.

    A manifest in `folder/.embedsmith/` records the fingerprint of the inputs and the hash of each file.
    While the files move into place it holds, as "next", the manifest that it is to become. So whoever comes
    after a kill can finish the move.
    """

    def __init__(self, folder: Path, stage: str, names: Sequence[str], overwrite: bool = False) -> None:
        self.folder, self.stage, self.names, self.overwrite = folder, stage, names, overwrite
        self._manifest_path = folder / STATE_DIR / f"{stage}.json"
        self._scratch = folder / STATE_DIR / f"{stage}.partial"

    def produce(self, inputs: object, build: Callable[[Path], Summary], together: bool = False) -> Summary:
        """Return the stored summary if these inputs made the files; otherwise make them.

        `inputs` must cover all that the result depends on. `build` writes into the empty folder that it is
        given and returns a JSON summary. Its files move into place only when it has finished.

        Under torchrun rank 0 builds alone, or with `together` every rank calls `build` and rank 0 writes.
        """
        if (summary := distributed.on_first_rank(lambda: self.reusable(inputs))) is not None:
            log.info("%s: up to date", self.stage)
            return summary
        scratch = self._scratch
        with writing(self.folder), ExitStack() as stack:

            def begin() -> None:
                self.check_writable()
                stack.enter_context(exclusive(self.folder, self.stage))
                stack.callback(lambda: None if "next" in self._manifest() else remove(scratch))
                remove(scratch)
                scratch.mkdir()

            distributed.on_first_rank(begin)
            built = build(scratch) if together else distributed.on_first_rank(lambda: build(scratch))
            return distributed.on_first_rank(lambda: self._publish(inputs, built))

    def reusable(self, inputs: object) -> Summary | None:
        manifest = self._settled()
        if manifest.get("fingerprint") != fingerprint([__version__, inputs]):
            return None
        intact = all(self._is_ours(name, manifest["files"]) for name in manifest["files"])
        return manifest.get("summary") if intact else None

    def summary(self) -> Summary | None:
        """What the last finished build returned."""
        return self._settled().get("summary")

    def check_writable(self) -> None:
        """Refuse, before any work, if building would replace a file that this stage did not write."""
        if self.folder.exists() and not self.folder.is_dir():
            raise UserError(f"{self.folder} is a file. Name a folder for the output.")
        recorded = self._settled()["files"]
        at_risk = list(recorded)
        for name in self.names:
            if not (self.folder / name).is_dir():
                at_risk.append(name)
            elif not any(known.startswith(f"{name}/") for known in recorded):
                at_risk += [f"{name}/{file}" for file in files_under(self.folder / name)]
        self._refuse_foreign(at_risk, recorded)

    def _settled(self) -> dict[str, Any]:
        """The manifest, once a move that was interrupted is finished, if all of its files are still there."""
        if "next" in self._manifest():
            with writing(self.folder), exclusive(self.folder, self.stage, seconds=5):
                manifest = self._manifest()
                if "next" in manifest and all(map(self._is_ready, manifest["next"]["files"].items())):
                    self._refuse_foreign(manifest["files"], manifest["files"])
                    self._move(manifest)
        return self._manifest()

    def _is_ready(self, entry: tuple[str, list[str]]) -> bool:
        paths = (folder / entry[0] for folder in (self._scratch, self.folder))
        return next((digest(path) for path in paths if path.is_file()), None) in entry[1]

    def _publish(self, inputs: object, summary: Summary) -> Summary:
        old, scratch = self._manifest()["files"], self._scratch
        new = {name: [digest(scratch / name)] for name in files_under(scratch)}
        self._refuse_foreign([*(old | new)], old)
        sync(*{scratch / path for name in new for path in (Path(name), *Path(name).parents)})
        finished = {"files": new, "fingerprint": fingerprint([__version__, inputs]), "summary": summary}
        both = {name: old.get(name, []) + new.get(name, []) for name in old | new}
        moving = {"version": MANIFEST_VERSION, "files": both, "next": finished}
        write_json(self._manifest_path, moving)
        self._move(moving)
        return self._manifest()["summary"]

    def _move(self, moving: dict[str, Any]) -> None:
        new = moving["next"]["files"]
        for name in moving["files"].keys() - new.keys():
            (self.folder / name).unlink(missing_ok=True)
        for name in new:
            if (self._scratch / name).exists():
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(self._scratch / name, self.folder / name)
        sync(*{self.folder / parent for name in new for parent in Path(name).parents})
        remove(self._scratch)
        write_json(self._manifest_path, {"version": MANIFEST_VERSION, **moving["next"]})

    def _refuse_foreign(self, names: Sequence[str], recorded: dict[str, list[str]]) -> None:
        for name in () if self.overwrite else names:
            if (self.folder / name).exists() and not self._is_ours(name, recorded):
                why = "has changed since embedsmith wrote it" if name in recorded else "is already there"
                raise UserError(
                    f"{self.folder / name} {why}, and {self.stage} would replace it. "
                    "Move it, choose another output, or set overwrite=true."
                )

    def _is_ours(self, name: str, recorded: dict[str, list[str]]) -> bool:
        path = self.folder / name
        return name in recorded and path.is_file() and digest(path) in recorded[name]

    def _manifest(self) -> dict[str, Any]:
        manifest = read_stored(self._manifest_path, MANIFEST_VERSION, files=dict)
        if manifest is None and not self.overwrite:
            raise UserError(f"{self._manifest_path} is damaged. Run {self.stage} again with overwrite=true.")
        return manifest or {"files": {}}


def settle(path: Path) -> None:
    """Call before reading `path`: a stage that was killed may have left old and new files mixed there."""
    target = path.absolute()
    for folder in (target, *target.parents[:2]):
        for file in folder.glob(f"{STATE_DIR}/[!.]*.json"):
            try:
                manifest = read_stored(file, MANIFEST_VERSION, files=dict)
            except (UserError, OSError):  # reading the files does not need it
                continue
            if (
                manifest
                and "fingerprint" not in manifest
                and any((folder / name).is_relative_to(target) for name in manifest["files"])
                and Output(folder, file.stem, []).summary() is None
            ):
                raise UserError(f"{file.stem} was interrupted while it wrote to {path}. Run it again.")
