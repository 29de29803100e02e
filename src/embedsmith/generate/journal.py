"""Every reply, kept on disk under a hash of its request, so that no finished call is made twice."""

import json
import os
from pathlib import Path
from typing import Any

from embedsmith.errors import UserError
from embedsmith.hashing import fingerprint
from embedsmith.storage import STATE_DIR, sync, writing

VERSION = 1


class Journal:
    """An append-only file with one JSON line a reply. Only the lines' places are held in memory."""

    def __init__(self, folder: Path, reuse: bool, sync_every: int) -> None:
        self.path = folder / STATE_DIR / f"llm-journal-v{VERSION}.jsonl"
        for other in self.path.parent.glob("llm-journal-v*.jsonl") if reuse else ():
            if (number := other.stem.rpartition("v")[2]).isdecimal() and int(number) > VERSION:
                raise UserError(
                    f"{other} was written by a newer embedsmith. Upgrade embedsmith to use its replies, or "
                    "set resume=never to make the calls again."
                )
        with writing(folder):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("a+b")
            sync(self.path.parent)
        self._places: dict[str, int] = {}
        self._sync_every, self._written = sync_every, 0
        self._file.seek(0)
        place, line = 0, b"\n"
        for line in self._file:
            if reuse and (entry := _entry(line)):
                self._places[entry["key"]] = place
            place += len(line)
        if not line.endswith(b"\n"):  # a crash tore the last line
            self._file.write(b"\n")

    def get(self, key: str) -> Any:
        if key not in self._places:
            return None
        with writing(self.path.parent):  # a seek writes what a full disk has left in the buffer
            self._file.seek(self._places[key])
        entry = _entry(self._file.readline())
        return entry["value"] if entry and entry["key"] == key else None

    def add(self, key: str, value: Any) -> None:
        line = json.dumps({"key": key, "value": value, "check": _check(key, value)})
        with writing(self.path.parent):
            self._places[key] = self._file.seek(0, os.SEEK_END)
            self._file.write(line.encode() + b"\n")
            self._file.flush()
            self._written += 1
            if self._written % self._sync_every == 0:
                sync(self.path)

    def close(self) -> None:
        with writing(self.path.parent):
            self._file.close()
            sync(self.path)


def _check(key: str, value: Any) -> str:
    return fingerprint([key, value])[:8]


def _entry(line: bytes) -> dict[str, Any] | None:
    """None for a damaged line. The lines of embedsmith 0.1 have no check."""
    try:
        entry = json.loads(line)
    except ValueError:
        return None
    if not isinstance(entry, dict) or entry.keys() - {"check"} != {"key", "value"}:
        return None
    return entry if entry.get("check") in (None, _check(entry["key"], entry["value"])) else None
