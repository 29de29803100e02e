"""Files that outlast kills, full disks and other runs: atomic writes, scratch, locks and checked reads."""

import errno
import json
import os
import platform
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from embedsmith.errors import UserError
from embedsmith.hashing import fingerprint

STATE_DIR = ".embedsmith"

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NOT_ALLOWED = (errno.EACCES, errno.EPERM, errno.EROFS)
_PARTIAL = re.compile(r"\.partial-([0-9a-f]{8})-(?:(\d{1,7})-)?")
_SECONDS_TILL_ABANDONED = 86400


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
