"""Find the files of a corpus, and say why the others are left out."""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from embedsmith.documents.document import Skipped
from embedsmith.errors import UserError, did_you_mean
from embedsmith.formats import beir, tables
from embedsmith.formats.hub import local_path
from embedsmith.formats.images import image_files
from embedsmith.hashing import digest, fingerprint
from embedsmith.storage import STATE_DIR

MAX_FILE_BYTES = 256 << 20

KINDS = {
    **dict.fromkeys(("", ".txt", ".text"), "text"),
    **dict.fromkeys((".md", ".markdown", ".mdx"), "markdown"),
    **dict.fromkeys((".rst", ".rst.txt"), "rst"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), "html"),
    **{f".{kind}": kind for kind in ("pdf", "docx", "pptx", "epub")},
    **dict.fromkeys(tables.SUFFIXES, "table"),
}
_WAYS_IN = {
    **dict.fromkeys((".doc", ".docm", ".odt", ".rtf", ".pages"), "save it as DOCX"),
    **dict.fromkeys((".ppt", ".pptm", ".ppsx", ".odp"), "save it as PPTX"),
    **dict.fromkeys((".xls", ".xlsx", ".xlsm", ".ods", ".numbers"), "save it as CSV"),
    **dict.fromkeys((".zip", ".7z", ".rar", ".tar", ".tgz"), "unpack it"),
}
# What Office, editors, Windows and macOS leave beside the documents.
_LITTER = re.compile(r"\..*|~\$.*|.*~|#.*#|__MACOSX|thumbs\.db|desktop\.ini", re.IGNORECASE | re.DOTALL)
_EXTENSION = re.compile(r"(\.rst\.txt|\.(?=\d?[a-z])[a-z0-9]{1,10})?(\.gz)?$")


class Source(NamedTuple):
    name: str
    path: Path
    kind: str
    """A value of KINDS, or "passages" for a BEIR corpus."""
    digest: str


@dataclass
class Listing:
    root: Path
    sources: list[Source] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)

    def identity(self) -> object:
        return [[(source.name, source.kind, source.digest) for source in self.sources], self.skipped]


def most_unpacked(size: int) -> int:
    """The bytes that a compressed document of `size` bytes may unpack to."""
    return min(max(200 * size, 32 << 20), 1 << 30)


def split_name(name: str) -> tuple[str, str]:
    """A file's stem and lower-case extension. `.gz` is looked through; the end of `v3.1-beta` is none."""
    match = _EXTENSION.search(name.lower())
    assert match is not None
    return name[: len(name) - len(match[0])], match[1] or ""


def list_corpus(
    corpus: str | Path,
    extensions: Collection[str] | None = None,
    limit: int | None = None,
    outputs: Collection[Path] = (),
) -> Listing:
    """The first `limit` readable files of a folder, a file or an `hf://` folder, in order of name.

    Of `extensions`, one that has no reader is read as plain text. Subfolders in `outputs` are passed over.
    """
    root = local_path(corpus)
    if not root.exists():
        nearby = [path.name for path in root.parent.glob("*")]
        raise UserError(f"There is no file or folder {root}.{did_you_mean(root.name, nearby)}")
    ours = {path.resolve() for path in outputs}
    if root.resolve() in ours:
        raise UserError(f"{root} is both the documents and the output. Name a subfolder as the output.")
    listing = Listing(root)
    base = root if root.is_dir() else root.parent
    images: set[Path] = set()
    for path, reason in _walk(root, ours) if root.is_dir() else [(root, "")]:
        if path in images:
            continue
        name = os.fsencode(path.relative_to(base).as_posix()).decode(errors="backslashreplace")
        try:
            kind, reason = ("", reason) if reason else _classify(path, root, extensions)
            if kind and limit is not None and len(listing.sources) >= limit:
                reason = f"beyond num_files={limit}"
            if not reason:
                named = image_files(path) if kind == "passages" else []
                images.update(named)
                content = fingerprint(list(map(digest, [path, *named]))) if named else digest(path)
                listing.sources.append(Source(name, path, kind, content))
        except OSError as error:
            reason = f"cannot be opened: {error.strerror}"
        if reason:
            listing.skipped.append(Skipped(name, reason))
    return listing


def _walk(root: Path, ours: Collection[Path]) -> Iterator[tuple[Path, str]]:
    """Each visible file, with a reason if its place alone rules it out."""
    errors: list[OSError] = []
    labelled: list[Path] = []
    for top, folders, files in os.walk(root, onerror=errors.append):
        folder = Path(top)
        visible = [folder / name for name in sorted(folders) if not _LITTER.fullmatch(name)]
        visible = [
            path for path in visible if not (path.resolve() in ours or os.access(path / STATE_DIR, os.F_OK))
        ]
        folders[:] = [path.name for path in visible]
        stems = {split_name(name)[0].lower() for name in files if KINDS.get(split_name(name)[1]) == "table"}
        if "corpus" in stems and ("queries" in stems or beir.is_collection(folder)):
            labelled.append(folder)
        in_beir = any(folder.is_relative_to(parent) for parent in labelled)
        for name in sorted(name for name in files if not _LITTER.fullmatch(name)):
            stem, extension = split_name(name)
            is_corpus = folder in labelled and stem.lower() == "corpus" and KINDS.get(extension) == "table"
            yield folder / name, "in a BEIR folder, only the corpus is read" * (in_beir and not is_corpus)
        yield from (
            (path, "a link to a folder, which is not followed") for path in visible if path.is_symlink()
        )
    yield from ((Path(error.filename), f"cannot be opened: {error.strerror}") for error in errors)


def _classify(path: Path, root: Path, extensions: Collection[str] | None) -> tuple[str, str]:
    """The kind of a file, or the reason to skip it."""
    extension = split_name(path.name)[1]
    if not path.is_file():
        return "", "a broken link, or not a regular file"
    spellings = (".rst", ".txt") if extension == ".rst.txt" else (extension,)
    if extensions is not None and not any(spelling in extensions for spelling in spellings):
        return "", "not among file_extensions"
    kind = KINDS.get(extension, "text" if extensions else "")
    if not kind:
        way_in = _WAYS_IN.get(extension, "if it is plain text, name it in file_extensions")
        return "", f"no reader for {extension}: {way_in}"
    if kind == "table" and path.suffix.lower() == ".gz":
        return "", "a compressed table: unpack it"
    if kind == "table":
        return "passages" if _holds_passages(path, root) else kind, ""
    if path.stat().st_size > MAX_FILE_BYTES:
        return "", f"larger than {MAX_FILE_BYTES >> 20} MB: split it"
    return kind, ""


def _holds_passages(path: Path, root: Path) -> bool:
    """Whether this is a BEIR corpus: the one file named, or `corpus.*` at the top of the folder."""
    named_corpus = path.stem.lower() == "corpus"
    if not (path == root or (named_corpus and path.parent == root)):
        return False
    try:
        first = next(tables.read_rows(path, ("_id", "id", "text")), None)
    except UserError:
        return named_corpus  # reading it will raise the same error, and stop the run
    ids = {"_id", "id"} if named_corpus else {"_id"}
    return (
        first is not None
        and bool({"text", "image"} & first.values.keys())
        and bool(ids & first.values.keys())
    )
