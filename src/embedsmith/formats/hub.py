"""Where data lies: at a path, or on the Hugging Face Hub as `hf://org/dataset[@revision][/subfolder]`."""

import glob
import os
import re
from pathlib import Path
from urllib.parse import unquote

from embedsmith.artifacts import settle
from embedsmith.errors import UserError

# pathlib folds "hf://" into "hf:/", so both are accepted.
_URI = re.compile(
    r"hf://?(?:datasets/(?=[^/]+/[^/]))?(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(?P<inner>.*))?"
)


def is_hub(source: str | Path) -> bool:
    return str(source).startswith("hf:/")


def written_path(name: str, start: Path = Path()) -> Path:
    """A path from a file or a command line, which may have been written on Windows."""
    path = start / os.path.expanduser(name)  # noqa: PTH111  (pathlib's fails on "~$a.csv")
    return path if "\\" not in name or path.exists() else written_path(name.replace("\\", "/"), start)


def local_path(source: str | Path) -> Path:
    """Where `source` is on this machine. A Hub source is downloaded into the Hub cache, or found there."""
    if not is_hub(source):
        settle(path := written_path(str(source)))
        return path
    parts = _URI.fullmatch(str(source))
    inner = (parts["inner"] or "").strip("/") if parts else ""
    if not parts or ".." in inner.split("/"):
        raise UserError(f"Cannot read '{source}'. Write hf://org/dataset[@revision][/subfolder].")
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError

    try:
        folder = snapshot_download(
            parts["repo"],
            repo_type="dataset",
            revision=unquote(parts["revision"] or "") or None,
            allow_patterns=[glob.escape(inner), f"{glob.escape(inner)}/*"] if inner else None,
        )
    except (OSError, HFValidationError) as error:
        raise UserError(
            f"Cannot download {source}: {str(error).strip().splitlines()[0]} "
            "Check the name, the revision and the network; a private or gated data set needs HF_TOKEN."
        ) from None
    if not Path(folder, inner).exists():
        raise UserError(f"The data set {parts['repo']} has nothing at '{inner}'. Check {source}.")
    return Path(folder, inner)
