"""Images in requests. They come only as data URLs: the server fetches no address and opens no file."""

import io
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from PIL import Image

from embedsmith.errors import UserError
from embedsmith.formats.images import from_data_url, image_format
from embedsmith.records import ImagePassage
from embedsmith.serve.protocol import ApiError, Modality

if TYPE_CHECKING:
    from embedsmith.serve.stage import DeployConfig

_DATA_URL = re.compile(
    r"""(?:<img\s{1,8}src=["'])?(data:image/[\w.+-]{1,20};base64,[A-Za-z0-9+/]*=*)(?:["']\s{0,8}/?>)?"""
)

Part = tuple[str, str | None]  # a text, and the data URL of any image


def split_inputs(
    inputs: Sequence[str], modality: Modality | list[Modality] | None, reads_images: bool
) -> list[Part]:
    """To a model that reads no images, a data URL within a text is text."""
    stated = modality if isinstance(modality, list) else [modality]
    if len(stated) not in (1, len(inputs)):
        raise _invalid("modality must be one value, or one for each input.", "modality")
    parts: list[Part] = []
    for index, text in enumerate(inputs):
        kind = stated[index % len(stated)]
        if kind in ("image", "text_image") or (reads_images and kind is None):
            found = _DATA_URL.search(text)
        else:
            found = None if reads_images else _DATA_URL.match(text)
        if not found and kind in ("image", "text_image"):
            raise _invalid(
                f"Input {index} needs a data URL: data:image/png;base64,... No address is fetched."
            )
        if found and _DATA_URL.search(text, found.end()):
            raise _invalid(f"Input {index} holds more than one image. Send each as an input of its own.")
        words = f"{text[: found.start()].strip()} {text[found.end() :].strip()}".strip() if found else text
        if kind == "image" and words:
            raise _invalid(f"Input {index} holds text beside its image. Set modality to text_image.")
        parts.append((words, found[1] if found else None))
    return parts


def as_passages(parts: Sequence[Part], reads_images: bool, config: "DeployConfig") -> list[str]:
    """Only the images' headers are read here."""
    count = sum(url is not None for _, url in parts)
    if count and not reads_images:
        raise _invalid("This model reads text, not images.")
    if count > config.max_images:
        message = f"The request has {count} images, and the most is {config.max_images}. Split it."
        raise ApiError(413, "request_too_large", message)
    passages: list[str] = []
    for index, (text, url) in enumerate(parts):
        if url is None:
            passages.append(text)
            continue
        try:
            data = from_data_url(url, place := f"The image of input {index}")
            image_format(data, place)
        except UserError as error:
            raise _invalid(str(error)) from None
        if math.prod(Image.open(io.BytesIO(data)).size) > config.max_image_pixels:
            message = f"{place} has more than {config.max_image_pixels:,} pixels. Scale it down."
            raise ApiError(413, "request_too_large", message)
        passages.append(ImagePassage.of(data, text))
    return passages


def _invalid(message: str, param: str = "input") -> ApiError:
    return ApiError(400, "invalid_request", message, param)
