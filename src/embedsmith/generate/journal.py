"""Every reply, kept on disk under a hash of its request, so that no finished call is made twice."""

import json
import os
from pathlib import Path
from typing import Any

from embedsmith.artifacts import STATE_DIR

VERSION = 1


class Journal:
    """An append-only file with one JSON line a reply. Only the lines' places are held in memory."""

    def __init__(self, folder: Path, reuse: bool, sync_every: int) -> None:
        self.path = folder / STATE_DIR / f"llm-journal-v{VERSION}.jsonl"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self.path.open("a+b")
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
        self._file.seek(self._places[key])
        entry = _entry(self._file.readline())
        return entry["value"] if entry and entry["key"] == key else None

    def add(self, key: str, value: Any) -> None:
        self._places[key] = self._file.seek(0, os.SEEK_END)
        self._file.write(json.dumps({"key": key, "value": value}).encode() + b"\n")
        self._file.flush()
        self._written += 1
        if self._written % self._sync_every == 0:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def _entry(line: bytes) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
    except ValueError:
        return None
    return entry if isinstance(entry, dict) and entry.keys() == {"key", "value"} else None
