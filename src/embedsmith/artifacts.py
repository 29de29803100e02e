"""Fingerprints, atomic writes, and the rule that a stage replaces only files that it wrote."""

import json
import logging
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import xxhash

from embedsmith import distributed
from embedsmith.errors import UserError
from embedsmith.version import __version__

log = logging.getLogger(__name__)

STATE_DIR = ".embedsmith"
MANIFEST_VERSION = 1

Summary = dict[str, Any]


def fingerprint(value: object) -> str:
    """A hash of any JSON-like value."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def digest(path: Path) -> str:
    """A hash of a file's bytes, or of the names and bytes of a folder's visible files."""
    if path.is_dir():
        return fingerprint({name: digest(path / name) for name in _files_under(path)})
    hasher = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write a file or a new folder at; it becomes `path` once the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield partial
        partial.replace(path)
    finally:
        if partial.is_dir():
            shutil.rmtree(partial)
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    with atomic(path) as partial:
        text = json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False, default=str)
        partial.write_text(text + "\n", encoding="utf-8")


@contextmanager
def exclusive(folder: Path, name: str) -> Iterator[None]:
    """Hold the lock `name` in `folder`, or refuse at once when another process has it."""
    from filelock import FileLock, Timeout

    (folder / STATE_DIR).mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / STATE_DIR / f"{name}.lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"Another run is writing to {folder}. Wait for it, or use another folder.") from None
    try:
        yield
    finally:
        lock.release()


class Output:
    """The files and subfolders `names` that one stage writes in `folder`.

    A manifest in `folder/.embedsmith/` records the fingerprint of the inputs and the hash of each file.
    """

    def __init__(self, folder: Path, stage: str, names: Sequence[str], overwrite: bool = False) -> None:
        self.folder, self.stage, self.names, self.overwrite = folder, stage, names, overwrite
        self._manifest_path = folder / STATE_DIR / f"{stage}.json"

    def produce(self, inputs: object, build: Callable[[Path], Summary], together: bool = False) -> Summary:
        """Return the stored summary if these inputs made the files; otherwise make them.

        `inputs` must cover all that the result depends on. `build` writes into the empty folder that it is
        given and returns a JSON summary. Its files move into place only when it has finished.

        Under torchrun rank 0 builds alone, or with `together` every rank calls `build` and rank 0 writes.
        """
        if (summary := distributed.on_first_rank(lambda: self.reusable(inputs))) is not None:
            log.info("%s: up to date", self.stage)
            return summary
        scratch = self.folder / STATE_DIR / f"{self.stage}.partial"
        with ExitStack() as stack:

            def begin() -> None:
                self.check_writable()
                stack.enter_context(exclusive(self.folder, self.stage))
                stack.callback(shutil.rmtree, scratch, ignore_errors=True)
                shutil.rmtree(scratch, ignore_errors=True)
                scratch.mkdir()

            distributed.on_first_rank(begin)
            built = build(scratch) if together else distributed.on_first_rank(lambda: build(scratch))
            return distributed.on_first_rank(lambda: self._publish(scratch, inputs, built))

    def reusable(self, inputs: object) -> Summary | None:
        manifest = self._manifest()
        if manifest.get("fingerprint") != fingerprint([__version__, inputs]):
            return None
        intact = all(self._is_ours(name, manifest["files"]) for name in manifest["files"])
        return manifest["summary"] if intact else None

    def summary(self) -> Summary | None:
        """What the last finished build returned."""
        return self._manifest().get("summary")

    def check_writable(self) -> None:
        """Refuse, before any work, if building would replace a file that this stage did not write."""
        if self.folder.exists() and not self.folder.is_dir():
            raise UserError(f"{self.folder} is a file. Name a folder for the output.")
        recorded = self._manifest()["files"]
        at_risk = list(recorded)
        for name in self.names:
            if not (self.folder / name).is_dir():
                at_risk.append(name)
            elif not any(known.startswith(f"{name}/") for known in recorded):
                at_risk += [f"{name}/{file}" for file in _files_under(self.folder / name)]
        self._refuse_foreign(at_risk, recorded)

    def _publish(self, scratch: Path, inputs: object, summary: Summary) -> Summary:
        old = self._manifest()["files"]
        new = {name: [digest(scratch / name)] for name in _files_under(scratch)}
        self._refuse_foreign([*(old | new)], old)
        # A kill between two moves leaves some old and some new files: both stay ours, neither is reused.
        both = {name: old.get(name, []) + new.get(name, []) for name in old | new}
        write_json(self._manifest_path, {"version": MANIFEST_VERSION, "files": both})
        for name in old.keys() - new.keys():
            (self.folder / name).unlink(missing_ok=True)
        for name in new:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(scratch / name, self.folder / name)
        finished = {"fingerprint": fingerprint([__version__, inputs]), "summary": summary}
        write_json(self._manifest_path, {"version": MANIFEST_VERSION, "files": new, **finished})
        return self._manifest()["summary"]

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
        try:
            return json.loads(self._manifest_path.read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return {"files": {}}


def _files_under(folder: Path) -> list[str]:
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(name.as_posix() for name in names if not any(part[0] == "." for part in name.parts))
