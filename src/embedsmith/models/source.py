"""From what the user calls a model to the folder that holds it. Needs no torch."""

import json
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import Any

from embedsmith.artifacts import settle
from embedsmith.errors import UserError
from embedsmith.hashing import digest, fingerprint
from embedsmith.records import Role

# Pickled weights are left out on purpose: loading one can run code.
_MODEL_FILES = ("*.json", "*.txt", "*.safetensors", "*.model", "*.jinja", "*.py", "LICENSE*", "NOTICE*")
_OTHER_RUNTIMES = ("onnx/*", "openvino/*", "coreml/*", "original/*", "consolidated.*")
ROUTER_FILE = "router_config.json"
TOWERS: dict[Role, str] = {"query": "query", "passage": "document"}
_INSIDE = (".", "model", "consolidated", "model/consolidated", "LATEST/model/consolidated")


def resolve_model(name: str | Path) -> Path:
    """The folder of a Hub model, a model folder, a run's output folder or a checkpoint (`LATEST` too)."""
    path = follow_pointers(Path(name).expanduser())
    settle(path)
    if path.exists():
        folders = (follow_pointers(path / inside) for inside in _INSIDE)
        folder = next((folder for folder in folders if holds_model(folder)), None)
        if folder is None and (path / ROUTER_FILE).is_file():
            raise UserError(f"{name} is a Router model without whole models in query/ and document/.")
        if folder is None:
            raise UserError(
                f"{name} holds no model (no config.json). Name a model's folder or a finished run's."
            )
    elif str(name).partition("@")[0].count("/") > 1 or str(name).startswith((".", "/", "~")):
        raise UserError(f"There is no model folder {name}. Check the path, or run the finetune stage first.")
    else:
        folder = _download(str(name))
    if any(_needs_pickle(tower_folder(folder, role)) for role in TOWERS):
        raise UserError(
            f"The model {name} has no .safetensors weights, and pickled weights are never loaded. "
            "If its page on the Hub has a pull request that adds them, name that, as in NAME@refs/pr/1. "
            "Or, if you trust the model, load and save it with sentence-transformers to convert it."
        )
    return folder


def _needs_pickle(folder: Path) -> bool:
    """Even with `use_safetensors`, transformers unpickles an adapter, and any file that these two name."""
    named = [
        read_object(folder / "config.json").get("transformers_weights") or "model.safetensors",
        *(
            file
            for index in folder.glob("*.safetensors.index.json")
            for file in read_object(index).get("weight_map", {}).values()
        ),
    ]
    adapter = (folder / "adapter_config.json").exists()
    return (
        not any(folder.glob("*.safetensors"))
        or not all(str(file).endswith((".safetensors", ".safetensors.index.json")) for file in named)
        or (adapter and not (folder / "adapter_model.safetensors").is_file())
    )


def holds_model(folder: Path) -> bool:
    return (tower_folder(folder) / "config.json").is_file()


def has_two_towers(folder: Path) -> bool:
    """Whether `folder` holds one whole model for queries and another for passages."""
    return all((folder / name / "config.json").is_file() for name in TOWERS.values())


def tower_folder(folder: Path, role: Role = "passage") -> Path:
    return folder / TOWERS[role] if has_two_towers(folder) else folder


def follow_pointers(path: Path) -> Path:
    """Replace a `LATEST` that is a `LATEST.txt` file, not a link, with the folder that it names."""
    result = Path()
    for part in path.parts:
        pointer = result / f"{part}.txt"
        use_pointer = part in ("LATEST", "LOWEST_VAL") and not (result / part).exists() and pointer.is_file()
        result /= pointer.read_text(encoding="utf-8").strip() if use_pointer else part
    return result


def model_digest(name: str | Path) -> str:
    """A hash of the model's files."""
    folder = resolve_model(name)
    if has_two_towers(folder):
        return fingerprint([model_digest(folder / tower) for tower in TOWERS.values()])
    hashes = {}
    for path in (*folder.glob("*"), *folder.glob("*/*")):
        file = path.relative_to(folder).as_posix()
        if path.is_file() and _matches(file, _MODEL_FILES) and not _matches(file, (*_OTHER_RUNTIMES, ".*")):
            target = path.resolve()  # the Hub's cache already names each file by its hash
            hashes[file] = target.name if target.parent.name == "blobs" else digest(path)
    return fingerprint(hashes)


def read_json(path: Path) -> Any:
    """One of a model's JSON files; empty when it is absent."""
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Restore it or fetch the model again.") from None


def read_object(path: Path) -> dict[str, Any]:
    if not isinstance(values := read_json(path), dict):
        raise UserError(f"{path} is not a JSON object. Restore it or fetch the model again.")
    return values


def _matches(file: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(file, pattern) for pattern in patterns)


@cache
def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    repo, _, revision = name.partition("@")
    try:
        folder = snapshot_download(
            repo,
            revision=revision or None,
            allow_patterns=[*_MODEL_FILES, "README.md"],
            ignore_patterns=[*_OTHER_RUNTIMES],
        )
    except (OSError, ValueError) as error:
        raise UserError(
            f"The model '{name}' is not a folder here and could not be fetched from huggingface.co "
            f"({str(error).strip().splitlines()[0]}). "
            "Check the name and the network; a gated model needs HF_TOKEN."
        ) from None
    return Path(folder)
