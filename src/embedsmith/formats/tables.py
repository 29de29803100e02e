"""Rows of JSONL, JSON, CSV, TSV and Parquet files, each with its place for error messages."""

import csv
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from embedsmith.errors import UserError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")

_SEPARATORS = ",\t;|"
_VISIBLE = re.compile(r"\S")
_LINES_ABOVE_HEADER = 20
_LONGEST_CELL = 2**31 - 1
_ROWS_AT_ONCE = 4096
_IMAGES_AT_ONCE = 32


class Row(NamedTuple):
    """`place` reads like "data.csv, line 3". Names in a CSV, TSV or Parquet header are lower-cased."""

    place: str
    values: dict[str, Any]

    def get(self, *names: str) -> Any:
        """The value under the first of `names` that has one. A blank cell has none."""
        for name in names:
            value = self.values.get(name)
            if value is not None and value != "":
                return value
        return None

    def text(self, *names: str) -> str:
        """The first of `names` as text, or "" when the row has none of them."""
        return as_text(self.get(*names), self.place, names[0])

    def required(self, *names: str) -> str:
        if (text := self.text(*names)).strip():
            return text
        if any(name in self.values for name in names):
            raise UserError(f"{self.place}: '{names[0]}' is empty. Fill it in or remove the row.")
        found = ", ".join(list(self.values)[:12]) or "no fields"
        raise UserError(f"{self.place}: there is no '{names[0]}' field (found: {found}). Add or rename it.")


def as_text(value: Any, place: str, name: str) -> str:
    """Text from a string or a number, as ids and short queries are often stored."""
    if isinstance(value, str):
        try:
            value.isascii() or value.encode()
        except UnicodeEncodeError:
            raise UserError(f"{place}: '{name}' has half of a \\u escape pair. Remove it.") from None
        return value
    if value is None or value != value:
        return ""
    if type(value) not in (int, float):
        raise UserError(f"{place}: '{name}' must be text, not {type(value).__name__}.")
    return str(value).removesuffix(".0")


def read_rows(path: Path, columns: Collection[str] = (), headerless: Sequence[str] = ()) -> Iterator[Row]:
    """Stream the rows of a table. Blank rows are skipped.

    In CSV and TSV the header is the first line that names one of `columns`, which also settles the separator
    and passes over title rows. Where no line does, the cells are named by `headerless` if that is given.
    """
    match path.suffix.lower():
        case ".jsonl" | ".ndjson":
            return _json_lines(path)
        case ".json":
            return json_rows(read_json(path), path)
        case ".csv" | ".tsv":
            return _separated(path, columns, headerless)
        case ".parquet":
            return _parquet(path)
    raise UserError(f"Cannot read {path} as a table. Save it as one of: {', '.join(SUFFIXES)}.")


def read_json(path: Path) -> Any:
    """A file's JSON value. Several values in a row, as in JSONL, come back as a list."""
    decoder, values, end = json.JSONDecoder(), [], 0
    with _opened(path) as file:
        text = file.read()
        try:
            while start := _VISIBLE.search(text, end):
                value, end = decoder.raw_decode(text, start.start())
                values.append(value)
        except json.JSONDecodeError as error:
            raise _not_json(f"{path}, line {error.lineno}", error) from None
    return values[0] if len(values) == 1 else values


def json_rows(value: Any, path: Path) -> Iterator[Row]:
    """The rows in an array, in `{"data": [...]}`, or in one object."""
    if isinstance(value, dict) and isinstance(value.get("data"), list):
        value = value["data"]
    for number, item in enumerate(value if isinstance(value, list) else [value], 1):
        yield _object_row(f"{path}, record {number}", item)


def write_jsonl(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    encode = json.JSONEncoder(ensure_ascii=False, default=str).encode
    with path.open("w", encoding="utf-8", newline="") as file:
        file.writelines(encode(row) + "\n" for row in rows)


def record_batches(rows: Iterable[Sequence[Any]], schema: Any, images: bool = False) -> Iterator[Any]:
    """Rows of cells as Arrow batches, few enough at a time to hold in memory."""
    import pyarrow as pa

    remaining = iter(rows)
    while part := list(islice(remaining, _IMAGES_AT_ONCE if images else _ROWS_AT_ONCE)):
        yield pa.record_batch(list(zip(*part, strict=True)), schema=schema)


@contextmanager
def _opened(path: Path, newline: str | None = None) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig", newline=newline) as file:
            yield file
    except FileNotFoundError:
        raise UserError(f"There is no file {path}. Check the path.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it again with the UTF-8 encoding.") from None
    except RecursionError:
        raise UserError(f"{path} nests values too deeply to read. Flatten its records.") from None


def _not_json(place: str, error: json.JSONDecodeError) -> UserError:
    return UserError(f"{place} is not valid JSON: {error.msg} (column {error.colno}). Fix or remove it.")


def _object_row(place: str, value: Any) -> Row:
    if not isinstance(value, dict):
        raise UserError(f"{place} must be a JSON object, {{...}}, not {json.dumps(value)[:40]}.")
    return Row(place, value)


def _json_lines(path: Path) -> Iterator[Row]:
    started = False
    with _opened(path) as file:
        for number, line in enumerate(file, 1):
            if line.isspace():
                continue
            if not started and (line.lstrip()[0] == "[" or line.strip() == "{"):
                yield from json_rows(read_json(path), path)
                return
            try:
                value = json.loads(line)
            except json.JSONDecodeError as error:
                raise _not_json(f"{path}, line {number}", error) from None
            if not started and isinstance(value, dict) and list(value) == ["data"]:
                yield from json_rows(value, path)
            else:
                yield _object_row(f"{path}, line {number}", value)
            started = True


def _parquet(path: Path) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            names = [name.strip().lower() for name in file.schema_arrow.names]
            images = any(leaf.name == "bytes" or "image" in leaf.path for leaf in file.schema)
            parts = file.iter_batches(_IMAGES_AT_ONCE if images else _ROWS_AT_ONCE, use_threads=False)
            batches = ([column.to_pylist() for column in batch] for batch in parts)
            records = (cells for batch in batches for cells in zip(*batch, strict=True))
            for number, cells in enumerate(records, 1):
                yield Row(f"{path}, row {number}", dict(zip(names, cells, strict=True)))
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"Cannot read {path} as Parquet: {error}") from None


def _separated(path: Path, columns: Collection[str], headerless: Sequence[str]) -> Iterator[Row]:
    csv.field_size_limit(_LONGEST_CELL)
    with _opened(path, newline="") as file:
        top = list(islice(file, _LINES_ABOVE_HEADER))
        if not any(line.strip() for line in top) and not file.read().strip():
            return
        skipped, separator, names = _header(path, top, columns, headerless)

        def reader(quoting: Any) -> Any:
            file.seek(0)
            lines = islice(file, skipped, None)
            return csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)

        # Spreadsheets quote the cells of a TSV; most scripts write quotation marks as plain text.
        plain = separator == "\t" and not _quoted_evenly(reader(csv.QUOTE_MINIMAL), len(names))
        records = reader(csv.QUOTE_NONE if plain else csv.QUOTE_MINIMAL)
        line = skipped + 1
        try:
            for cells in records:
                if any(cell.strip() for cell in cells[len(names) :]):
                    raise UserError(
                        f"{path}, line {line} has {len(cells)} cells under {len(names)} columns. "
                        f"Put double quotes around text that holds {separator!r}."
                    )
                if any(map(str.strip, cells)) and _names(cells) != names:
                    cells += [""] * (len(names) - len(cells))
                    yield Row(f"{path}, line {line}", dict(zip(names, cells, strict=False)))
                line = skipped + records.line_num + 1
        except csv.Error as error:
            raise UserError(f"{path}, line {line}: {error}. Check its double quotes.") from None


def _quoted_evenly(records: Iterable[list[str]], width: int) -> bool:
    try:
        return all(len(cells) >= width or not any("\n" in cell for cell in cells) for cells in records)
    except csv.Error:
        return False


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _header(
    path: Path, top: list[str], columns: Collection[str], headerless: Sequence[str]
) -> tuple[int, str, list[str]]:
    """How many lines come before the data, the separator, and the names of the columns."""
    separators = sorted(
        _SEPARATORS, key=lambda mark: mark != ("\t" if path.suffix.lower() == ".tsv" else ",")
    )
    candidates = [
        (number, mark, _names(next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])))
        for number, line in enumerate(top, 1)
        for mark in separators
        if not line.lower().startswith("sep=")
    ]
    if columns:
        named = [entry for entry in candidates if any(name in columns for name in entry[2])]
    else:
        named = [entry for entry in candidates if sum(map(bool, entry[2])) > 1]
        named = named or [entry for entry in candidates if any(entry[2])]
    if not named and headerless:
        return 0, max(separators, key=lambda mark: sum(mark in line for line in top)), list(headerless)
    if not named:
        raise UserError(f"{path} has no header line. Add one that names its columns: {', '.join(columns)}.")
    first_line = [entry for entry in named if entry[0] == named[0][0]]
    number, mark, names = max(first_line, key=lambda entry: len(entry[2]))
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{path}, line {number}: two columns are named '{repeated[0]}'. Rename one.")
    return number, mark, names
