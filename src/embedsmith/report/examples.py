"""A query as the report shows it, with two of its passages."""

import io
from typing import NamedTuple

from embedsmith.formats.images import as_data_url, decode_image
from embedsmith.records import ImagePassage, text_of

_THUMBNAIL = (480, 480)


class Shown(NamedTuple):
    id: str
    passage: str
    relevant: bool
    before: int | None  # its rank; None beyond the hits retrieved
    after: int | None

    @property
    def thumbnail(self) -> str | None:
        """A data URL, for a passage that is an image."""
        if not isinstance(self.passage, ImagePassage):
            return None
        image, file = decode_image(self.passage.read(), f"The image {self.id}"), io.BytesIO()
        image.thumbnail(_THUMBNAIL)
        image.save(file, "JPEG")
        return as_data_url(file.getvalue())


class Example(NamedTuple):
    query: str
    before: float
    after: float
    passages: list[Shown]


def excerpt(passage: str, length: int = 420) -> str:
    """Its start on one line, without the characters that could steer a terminal."""
    text = " ".join(text_of(passage)[: 4 * length].split())
    shown = "".join(filter(str.isprintable, text[:length]))
    return f"{shown.rstrip()}…" if len(text) > length else shown
