"""Collections that grow in a temporary file once they are large, and are read back through a memory map."""

import mmap
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import IO, TypeVar

from embedsmith.errors import UserError
from embedsmith.formats.images import ImageFile
from embedsmith.lazy import Keyed, Lazy
from embedsmith.records import ImagePassage, text_of

T = TypeVar("T")

_BYTES_IN_MEMORY = 8 << 20


class Spool:
    """Byte strings by number. The file has no name, so it goes with the process however that ends."""

    def __init__(self) -> None:
        self._ends = array("q", [0])
        self._file: IO[bytes] | None = None
        self._mapped: mmap.mmap | bytes = b""
        self._recent = bytearray()

    def add(self, data: bytes) -> int:
        self._recent += data
        self._ends.append(self._ends[-1] + len(data))
        if len(self._recent) > _BYTES_IN_MEMORY:
            self._flush()
        return len(self._ends) - 2

    def get(self, number: int) -> bytes:
        start, end, stored = self._ends[number], self._ends[number + 1], len(self._mapped)
        return (
            self._mapped[start:end] if end <= stored else bytes(self._recent[start - stored : end - stored])
        )

    def _flush(self) -> None:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._file.write(self._recent)
            self._file.flush()
        except OSError as error:
            raise NoRoom(
                f"Cannot keep the corpus in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with more room."
            ) from None
        self._mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        self._recent.clear()


class NoRoom(UserError):
    """The fault lies with the machine, not with the file being read."""


class Shelf(Lazy[T]):
    """A list of objects. Reading gives a copy, so one that was changed must be put back."""

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._spool = spool = Spool()
        super().__init__(lambda number: pickle.loads(spool.get(number)), array("q"))
        for item in items:
            self.append(item)

    def append(self, item: T) -> None:
        self._keys.append(self._spool.add(pickle.dumps(item)))

    def __setitem__(self, at: int, item: T) -> None:
        self._keys[at] = self._spool.add(pickle.dumps(item))

    def __delitem__(self, at: slice) -> None:
        del self._keys[at]


class PassageSpool(Keyed[str]):
    """Passages by id, in the order added. An image that has a file of its own is not copied."""

    ids: list[str]

    def __init__(self) -> None:
        self.ids, self.rows = [], {}
        self._texts, self._pictures = Spool(), Spool()
        self._images: dict[int, tuple[str, Callable[[], bytes]]] = {}

    @property
    def in_order(self) -> Sequence[str]:  # type: ignore[override]
        return Lazy(self._at, range(len(self.ids)))

    def __getitem__(self, key: str) -> str:
        return self._at(self.rows[key])

    def add(self, key: str, passage: str) -> bool:
        """False if the id already names another passage."""
        if key in self.rows:
            return self[key] == passage
        self.rows[key] = row = self._texts.add(text_of(passage).encode())
        self.ids.append(key)
        if isinstance(passage, ImagePassage):
            read = passage.read
            if not isinstance(read, ImageFile):
                read = partial(self._pictures.get, self._pictures.add(read()))
            self._images[row] = passage.digest, read
        return True

    def _at(self, row: int) -> str:
        text = self._texts.get(row).decode()
        return ImagePassage(text, *self._images[row]) if row in self._images else text
