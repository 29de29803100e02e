"""Image files as passages hold them: their limits, their pixels, and data URLs."""

import base64
import io
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from embedsmith.errors import UserError
from embedsmith.formats.tables import read_rows
from embedsmith.records import ImagePassage

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGE_BYTES = 32 << 20
MAX_IMAGE_PIXELS = 40_000_000

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")


@dataclass(frozen=True, slots=True)
class ImageFile:
    """Reads an image that has a file of its own."""

    path: Path

    def __call__(self) -> bytes:
        return self.path.read_bytes()


def image_format(data: bytes, place: str = "An image") -> str:
    """The format, in lower case, of an image that is within the limits. Only its header is read."""
    with _opened(data, place) as image:
        return "jpeg" if image.format == "MPO" else str(image.format).lower()


def decode_image(data: bytes, place: str = "An image") -> "Image":
    """Upright RGB pixels. What is transparent becomes white, as on a page."""
    from PIL import Image, ImageOps

    with _opened(data, place) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I;16"):  # converting alone would clip a 16-bit scan to white
            image = image.point(lambda value: value / 257)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def from_data_url(url: str, place: str = "An image") -> bytes:
    head, _, body = url.partition(",")
    if not (head.lower().startswith("data:") and head.lower().endswith(";base64")):
        raise UserError(f"{place} must be a data URL: data:image/png;base64,... No address is fetched.")
    _check_size(len(body) * 3 // 4 - 2, place)
    try:
        return base64.b64decode("".join(body.split()), validate=True)
    except ValueError:
        raise UserError(f"{place} is not valid base64. Encode the image file again.") from None


def is_address(image: Any) -> bool:
    return isinstance(image, str) and "://" in image[:12]


def as_data_url(data: bytes) -> str:
    return f"data:image/{image_format(data)};base64,{base64.b64encode(data).decode()}"


def passage_from(text: str, image: Any, folder: Path, place: str) -> str:
    """The passage that a row's text and image cells make: plain text where the image cell is empty.

    An image is a file's bytes, a data URL, a path below `folder`, or Hugging Face's `{bytes, path}`.
    """
    if isinstance(image, dict):
        image = image.get("bytes") or image.get("path")
    if not image:
        return text
    place = f"{place}: the image"
    if isinstance(image, str) and (image[:5].lower() == "data:" or is_address(image)):
        image = from_data_url(image, place)
    elif isinstance(image, str):
        path = _image_file(image, folder, place)
        _check_size(path.stat().st_size, place := f"{place} {path}")
        image_format(data := path.read_bytes(), place)
        return ImagePassage(text, ImagePassage.of(data).digest, ImageFile(path))
    elif not isinstance(image, bytes):
        raise UserError(f"{place} must be a path or a data URL, not {type(image).__name__}.")
    image_format(image, place)
    return ImagePassage.of(image, text)


def image_files(table: Path, fields: Sequence[str] = ("image",)) -> list[Path]:
    """The image files that a table names under `fields`, at any depth. Its reader reports those not there."""

    def names(value: Any, wanted: bool) -> Iterator[str]:
        if isinstance(value, dict):
            for key, item in value.items():
                yield from names(item, key.lower() in fields or (wanted and key == "path"))
        elif isinstance(value, list):
            for item in value:
                yield from names(item, wanted)
        elif wanted and isinstance(value, str) and not value.startswith("data:"):
            yield value

    files: dict[Path, None] = {}
    with suppress(UserError, OSError, RecursionError):
        for row in read_rows(table, fields) if _may_name(table, fields) else ():
            for name in names(row.values, False):
                with suppress(UserError, OSError):
                    files[_image_file(name, table.parent, row.place)] = None
    return list(files)


def _may_name(table: Path, fields: Sequence[str]) -> bool:
    """Rules most tables out without parsing them."""
    if table.suffix.lower() == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        try:
            parts = {part for leaf in pq.ParquetFile(table).schema for part in leaf.path.lower().split(".")}
        except pa.ArrowException:
            return False
        return "bytes" not in parts and not parts.isdisjoint(fields)
    with table.open("rb") as file:
        if table.suffix.lower() in (".csv", ".tsv"):
            return bool(re.search("|".join(fields).encode(), file.read(1 << 16), re.IGNORECASE))
        keys, window = [f'"{name}"'.encode() for name in fields], b""
        while block := file.read(1 << 20):
            window = window[-20:] + block
            if any(key in window for key in keys):
                return True
    return False


def _image_file(name: str, folder: Path, place: str) -> Path:
    """A data file may come from anyone, so it cannot name files outside its own folder."""
    path = folder / name.replace("\\", "/")
    if ".." in path.parts[len(folder.parts) :] or not path.absolute().is_relative_to(folder.absolute()):
        raise UserError(f"{place} '{name[:200]}' is outside {folder}. Move it there, or link its folder.")
    if not os.path.isfile(path):  # noqa: PTH113  (pathlib's fails on a name that is too long)
        raise UserError(f"{place} '{name[:200]}' is not a file in {folder}. Give its path, or a data URL.")
    return path


def _check_size(size: int, place: str) -> None:
    if size > MAX_IMAGE_BYTES:
        raise UserError(f"{place} is larger than {MAX_IMAGE_BYTES >> 20} MB. Compress it or scale it down.")


@contextmanager
def _opened(data: bytes, place: str) -> Iterator["Image"]:
    from PIL import Image

    _check_size(len(data), place)
    too_large = UserError(f"{place} has more than {MAX_IMAGE_PIXELS:,} pixels. Scale it down.")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
        with image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except UserError:
        raise
    except (OSError, SyntaxError, ValueError):
        raise UserError(f"{place} is damaged, or not one of {', '.join(_FORMATS)}. Save it again.") from None
