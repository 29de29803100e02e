"""Fingerprints, atomic writes, and the rule that a stage replaces only files that it wrote."""

import errno
import json
import logging
import os
import platform
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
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

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NOT_ALLOWED = (errno.EACCES, errno.EPERM, errno.EROFS)
_PARTIAL = re.compile(r"\.partial-([0-9a-f]{8})-(?:(\d{1,7})-)?")
_SECONDS_TILL_ABANDONED = 86400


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
def writing(folder: Path) -> Iterator[None]:
    """Turn a full disk or a folder that may not be written into a message, whichever library met it."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        number, place = _error_number(error), Path(str(getattr(error, "filename", None) or folder))
        inside = place.absolute().is_relative_to(folder.absolute()) or folder.is_relative_to(place)
        if number not in _NO_ROOM and not (number in _NOT_ALLOWED and inside):
            raise
        parts = (folder if inside else place).parts
        shown = Path(*takewhile(lambda part: not part.startswith((STATE_DIR, ".partial-")), parts))
        fix = "Make room there" if number in _NO_ROOM else "Get the right to write there"
        raise UserError(
            f"Cannot write to {shown}: {os.strerror(number)}. {fix} and run this again, or choose another "
            "output. Finished work is kept."
        ) from None


def _error_number(error: Exception) -> int:
    if in_rust := re.search(r"\(os error (\d+)\)", str(error)):  # safetensors and tokenizers
        return int(in_rust[1])
    if isinstance(error, OSError) and re.fullmatch(r"\d+ requested and \d+ written", str(error)):  # numpy
        return errno.ENOSPC
    return getattr(error, "errno", None) or 0


@contextmanager
def scratch_path(folder: Path, name: str = "") -> Iterator[Path]:
    """Yield a free hidden path in `folder`, and delete what is there afterwards, or at the next call here
    if this process is killed."""
    host = fingerprint(platform.node())[:8]
    path = folder / f".partial-{host}-{os.getpid()}-{uuid.uuid4().hex[:6]}-{name}"
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for other in folder.glob(".partial-*"):
            if _is_abandoned(other, host):
                remove(other)
        try:
            yield path
        finally:
            remove(path)


def _is_abandoned(path: Path, host: str) -> bool:
    if not (owner := _PARTIAL.match(path.name)):
        return False
    if owner[1] == host and owner[2]:
        import psutil

        return int(owner[2]) != os.getpid() and not psutil.pid_exists(int(owner[2]))
    with suppress(OSError):
        return time.time() - path.stat().st_mtime > _SECONDS_TILL_ABANDONED
    return False


def remove(path: Path) -> None:
    """Delete scratch, a file or a folder, as far as that can be done."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def sync(*paths: Path) -> None:
    """Put these files' bytes and these folders' names on the disk, so that they outlast a loss of power."""
    for path in paths if os.name == "posix" else ():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # not every file system can
                raise
        finally:
            os.close(descriptor)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write a file or a new folder at; it becomes `path` once the block ends well."""
    with scratch_path(path.parent, path.name) as partial:
        yield partial
        sync(*partial.rglob("*"), partial)
        partial.replace(path)
        sync(path.parent)


def write_json(path: Path, value: object) -> None:
    with atomic(path) as partial:
        text = json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False, default=str)
        partial.write_text(text + "\n", encoding="utf-8")


def read_stored(path: Path, version: int, **types: type) -> dict[str, Any] | None:
    """A JSON file of ours: empty if it is absent, None if it is damaged or lacks one of the keys `types`."""
    try:
        values = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except ValueError:
        return None
    if not isinstance(values, dict) or not isinstance(values.get("version"), int):
        return None
    if values["version"] > version:
        raise UserError(f"{path} was written by a newer embedsmith. Upgrade embedsmith to open it.")
    return values if all(isinstance(values.get(key), kind) for key, kind in types.items()) else None


def read_log(path: Path) -> list[dict[str, Any]]:
    """The rows of a log of training steps, less any that a crash has torn."""
    rows = []
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with suppress(ValueError):
            rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict) and isinstance(row.get("step"), int)]


@contextmanager
def exclusive(folder: Path, name: str, seconds: float = 0) -> Iterator[None]:
    """Hold the lock `name` in `folder`, or refuse when another process has it for longer than `seconds`."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder / STATE_DIR / f"{name}.lock", timeout=seconds)
    with writing(folder):
        (folder / STATE_DIR).mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(
                f"Another run is writing to {folder}. Wait for it, or use another folder."
            ) from None
    try:
        yield
    finally:
        lock.release()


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
        manifest = self.settled()
        if manifest.get("fingerprint") != fingerprint([__version__, inputs]):
            return None
        intact = all(self._is_ours(name, manifest["files"]) for name in manifest["files"])
        return manifest.get("summary") if intact else None

    def summary(self) -> Summary | None:
        """What the last finished build returned."""
        return self.settled().get("summary")

    def check_writable(self) -> None:
        """Refuse, before any work, if building would replace a file that this stage did not write."""
        if self.folder.exists() and not self.folder.is_dir():
            raise UserError(f"{self.folder} is a file. Name a folder for the output.")
        recorded = self.settled()["files"]
        at_risk = list(recorded)
        for name in self.names:
            if not (self.folder / name).is_dir():
                at_risk.append(name)
            elif not any(known.startswith(f"{name}/") for known in recorded):
                at_risk += [f"{name}/{file}" for file in _files_under(self.folder / name)]
        self._refuse_foreign(at_risk, recorded)

    def settled(self) -> dict[str, Any]:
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
        new = {name: [digest(scratch / name)] for name in _files_under(scratch)}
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


def _files_under(folder: Path) -> list[str]:
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(name.as_posix() for name in names if not any(part[0] == "." for part in name.parts))
