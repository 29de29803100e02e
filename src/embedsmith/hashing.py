"""Hashes of values, files and folders."""

import json
from pathlib import Path

import xxhash


def fingerprint(value: object) -> str:
    """A hash of any JSON-like value."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def digest(path: Path) -> str:
    """A hash of a file's bytes, or of the names and bytes of a folder's visible files."""
    if path.is_dir():
        return fingerprint({name: digest(path / name) for name in files_under(path)})
    hasher = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()


def files_under(folder: Path) -> list[str]:
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(name.as_posix() for name in names if not any(part[0] == "." for part in name.parts))
