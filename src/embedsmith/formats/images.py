"""Image files as passages hold them: their limits, their pixels, and data URLs."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from embedsmith.errors import UserError
from embedsmith.records import ImagePassage

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGE_BYTES = 32 << 20
MAX_IMAGE_PIXELS = 40_000_000

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")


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
    if isinstance(image, str) and (image[:5].lower() == "data:" or "://" in image[:12]):
        image = from_data_url(image, place)
    elif isinstance(image, str):
        path = image_file(image, folder, place)
        _check_size(path.stat().st_size, place := f"{place} {path}")
        image_format(data := path.read_bytes(), place)
        return ImagePassage(text, ImagePassage.of(data).digest, path.read_bytes)
    elif not isinstance(image, bytes):
        raise UserError(f"{place} must be a path or a data URL, not {type(image).__name__}.")
    image_format(image, place)
    return ImagePassage.of(image, text)


def image_file(name: str, folder: Path, place: str) -> Path:
    """A data file may come from anyone, so it cannot name files outside its own folder."""
    path = folder / name.replace("\\", "/")
    if ".." in path.parts[len(folder.parts) :] or not path.absolute().is_relative_to(folder.absolute()):
        raise UserError(f"{place} '{name[:200]}' is outside {folder}. Move it there, or link its folder.")
    if len(name) > 1000 or not path.is_file():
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
