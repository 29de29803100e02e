"""Sequences and mappings whose items are fetched when asked for, so that a corpus can stay on disk."""

from bisect import bisect_right
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, chain
from typing import Any, Generic, TypeVar, overload

T = TypeVar("T")


class Lazy(Sequence[T]):
    """`get(key)` for each of `keys`, called at every access. A slice is lazy too."""

    def __init__(self, get: Callable[[Any], T], keys: Any) -> None:
        self._get, self._keys = get, keys

    def __len__(self) -> int:
        return len(self._keys)

    @overload
    def __getitem__(self, at: int) -> T: ...
    @overload
    def __getitem__(self, at: slice) -> Sequence[T]: ...
    def __getitem__(self, at: int | slice) -> T | Sequence[T]:
        return Lazy(self._get, self._keys[at]) if isinstance(at, slice) else self._get(self._keys[at])

    def __iter__(self) -> Iterator[T]:
        return map(self._get, self._keys)


class Chain(Lazy[T]):
    """Sequences end to end, none of them copied."""

    def __init__(self, parts: Iterable[Sequence[T]]) -> None:
        self._parts = parts = list(parts)
        starts = [0, *accumulate(map(len, parts))]

        def get(row: int) -> T:
            part = bisect_right(starts, row) - 1
            return parts[part][row - starts[part]]

        super().__init__(get, range(starts[-1]))

    def __iter__(self) -> Iterator[T]:
        return chain.from_iterable(self._parts)


class Keyed(Mapping[str, T], Generic[T]):
    """A read-only mapping of distinct `ids` to the `items` in the same positions."""

    def __init__(self, ids: Sequence[str], items: Sequence[T]) -> None:
        self.ids, self.in_order = ids, items

    @cached_property
    def rows(self) -> dict[str, int]:
        return dict(zip(self.ids, range(len(self.ids)), strict=True))

    @cached_property
    def derived(self) -> dict[object, Any]:
        """Room for results that take a pass over every item."""
        return {}

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[str]:
        return iter(self.ids)

    def __contains__(self, key: object) -> bool:
        return key in self.rows

    def __getitem__(self, key: str) -> T:
        return self.in_order[self.rows[key]]

    def items(self) -> ItemsView[str, T]:
        return _InOrder(self)


class _InOrder(ItemsView[str, Any]):
    _mapping: Keyed[Any]

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return zip(self._mapping.ids, self._mapping.in_order, strict=True)


def keyed(mapping: Mapping[str, T]) -> Keyed[T]:
    """Any mapping, with access by position."""
    return mapping if isinstance(mapping, Keyed) else Keyed(list(mapping), list(mapping.values()))


def pick(items: Sequence[T], rows: Any) -> Sequence[T]:
    """The items at `rows`, a sequence or an array of positions."""
    return Lazy(items.__getitem__, rows)
