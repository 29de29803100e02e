"""Rows of JSONL, JSON, CSV, TSV and Parquet files, each with its place for error messages."""

import csv
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from embedsmith.errors import UserError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")

MAX_LINE_CHARS = 1 << 30
MAX_COLUMNS = 2000

_SEPARATORS = ",\t;|"
_VISIBLE = re.compile(r"\S")
_LINES_ABOVE_HEADER = 20
_PARQUET_BYTES = 256 << 20, 2000  # for any file, and for each of its bytes
_PARQUET_ROWS_AT_ONCE = 64  # a value that is stored once may stand in every row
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


def as_list(value: Any) -> list[Any]:
    """Where a list is expected, one item may stand alone."""
    return value if isinstance(value, list) else [] if value is None else [value]


def read_rows(
    path: Path, columns: Collection[str] = (), headerless: Sequence[Sequence[str]] = ()
) -> Iterator[Row]:
    """Stream the rows of a table. Blank rows are skipped.

    In CSV and TSV the header is the first line that names one of `columns`, which also settles the separator
    and passes over title rows. Where no line does, `headerless` offers names for each number of cells,
    which spaces may then separate too.
    """
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is a folder, a pipe or a device. Save the table as a file.")
    match path.suffix.lower():
        case ".jsonl" | ".ndjson":
            return _json_lines(path)
        case ".json":
            return json_rows(read_json(path), path)
        case ".csv" | ".tsv":
            return _separated(path, columns, headerless)
        case ".parquet":
            return _parquet(path)
    if path.suffix.lower() in (".gz", ".zip"):
        raise UserError(f"{path} is compressed. Unpack it.")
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
        except (ValueError, RecursionError) as error:
            line = getattr(error, "lineno", None) or text.count("\n", 0, start.start() if start else 0) + 1
            raise _not_json(f"{path}, line {line}", error) from None
    return values[0] if len(values) == 1 else values


def json_rows(value: Any, path: Path) -> Iterator[Row]:
    """The rows in an array, in `{"data": [...]}`, or in one object."""
    if isinstance(value, dict) and isinstance(value.get("data"), list):
        value = value["data"]
    for number, item in enumerate(as_list(value), 1):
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
        with path.open(encoding="utf-8", errors="surrogateescape") as file:
            lines = enumerate(_lines(file), 1)
            line = next((number for number, text in lines if re.search("[\udc80-\udcff]", text)), 1)
        raise UserError(
            f'{path}, line {line} is not UTF-8 text. Save the file again as UTF-8 (in Excel, "CSV UTF-8").'
        ) from None


def _lines(file: TextIO) -> Iterator[str]:
    """In files that were joined end to end, any line may start with a byte order mark."""
    for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARS), ""), 1):
        if len(line) == MAX_LINE_CHARS:
            raise UserError(
                f"{file.name}, line {number} is longer than {MAX_LINE_CHARS >> 20} MB. Write one row a line."
            )
        yield line.removeprefix("\ufeff")


def _not_json(place: str, error: ValueError | RecursionError) -> UserError:
    if isinstance(error, json.JSONDecodeError):
        return UserError(f"{place} is not valid JSON: {error.msg} (column {error.colno}). Fix or remove it.")
    if isinstance(error, RecursionError):
        return UserError(f"{place} nests values too deeply to read. Flatten its records.")
    return UserError(f"{place} holds a number with thousands of digits. Put quotes around it.")


def _object_row(place: str, value: Any) -> Row:
    if not isinstance(value, dict):
        raise UserError(f"{place} must be a JSON object, {{...}}, not {json.dumps(value)[:40]}.")
    return Row(place, value)


def _json_lines(path: Path) -> Iterator[Row]:
    started = False
    with _opened(path) as file:
        for number, line in enumerate(_lines(file), 1):
            if not line or line.isspace():
                continue
            if not started and (line.lstrip()[0] == "[" or line.strip() == "{"):
                yield from json_rows(read_json(path), path)
                return
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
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
            columns = ([column.to_pylist() for column in batch] for batch in _within_limit(file, path))
            records = (cells for batch in columns for cells in zip(*batch, strict=True))
            for number, cells in enumerate(records, 1):
                yield Row(f"{path}, row {number}", dict(zip(names, cells, strict=True)))
    except UserError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UserError(f"Cannot read {path} as Parquet: {error}. Export it again.") from None


def _within_limit(file: Any, path: Path) -> Iterator[list[Any]]:
    """The footer tells of compression. Repeated values show their size only as they are read."""
    limit = max(_PARQUET_BYTES[0], _PARQUET_BYTES[1] * path.stat().st_size)
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    leaves = (group.column(at) for group in groups for at in range(group.num_columns))
    declared, size = sum(leaf.total_uncompressed_size + 8 * leaf.num_values for leaf in leaves), 0
    for batch in file.iter_batches(_PARQUET_ROWS_AT_ONCE, use_threads=False) if declared <= limit else ():
        # A column of pandas' categories brings all of them with each batch.
        columns = [each.dictionary_decode() if hasattr(each, "dictionary") else each for each in batch]
        if (size := size + sum(each.get_total_buffer_size() for each in columns)) > limit:
            break
        yield columns
    if max(declared, size) > limit:
        raise UserError(f"{path} unpacks to more than {limit >> 20:,} MB. Save it as JSONL.")


def _separated(path: Path, columns: Collection[str], headerless: Sequence[Sequence[str]]) -> Iterator[Row]:
    csv.field_size_limit(MAX_LINE_CHARS)
    with _opened(path, newline="") as file:
        top = list(islice(_lines(file), _LINES_ABOVE_HEADER))
        if not any(map(str.strip, top)) and not any(map(str.strip, _lines(file))):
            return
        skipped, separator, names = _header(path, top, columns, headerless)
        blank = dict.fromkeys(names, "")

        def reader(quoting: Any) -> Any:
            file.seek(0)
            lines = islice(_lines(file), skipped, None)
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
                    yield Row(f"{path}, line {line}", blank | dict(zip(names, cells, strict=False)))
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


class _Split(NamedTuple):
    line: int
    mark: str
    names: list[str]


def _header(
    path: Path, top: list[str], columns: Collection[str], headerless: Sequence[Sequence[str]]
) -> tuple[int, str, list[str]]:
    """How many lines come before the data, the separator, and the names of the columns."""
    first_choice = "\t" if path.suffix.lower() == ".tsv" else ","
    marks = sorted(_SEPARATORS, key=lambda mark: mark != first_choice)
    spaced = [" "] if headerless else marks
    splits = [
        _Split(number, mark, _names(next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])))
        for number, line in enumerate(top, 1)
        if line.strip(_SEPARATORS + " \r\n") and not line.lower().startswith("sep=")
        for mark in (marks if any(mark in line for mark in _SEPARATORS) else spaced)
    ]
    filled = [split for split in splits if any(split.names)]
    wide = [split for split in filled if sum(map(bool, split.names)) > 1]
    named = [split for split in filled if set(split.names) & set(columns)] if columns else wide or filled
    if not named and headerless and wide:
        fitting = (
            (split.line - 1, split.mark, list(names))
            for split in wide
            for names in headerless
            if len(names) == sum(map(bool, split.names)) and split.line == wide[0].line
        )
        return next(fitting, (wide[0].line - 1, wide[0].mark, list(headerless[0])))
    if not named:
        raise UserError(f"{path} has no header line. Add one that names its columns: {', '.join(columns)}.")
    # A title such as "Content" looks like a header, but then the next line is one, with more columns.
    following = next((split.line for split in filled if split.line > named[0].line), 0)
    headers = [split.line for split in named if split in wide]
    line = following if headers[:1] == [following] else named[0].line
    number, mark, names = max((split for split in named if split.line == line), key=lambda s: len(s.names))
    uses = Counter(filter(None, names))
    if len(uses) > MAX_COLUMNS:
        raise UserError(f"{path}, line {number} names over {MAX_COLUMNS:,} columns. Keep those that matter.")
    if repeated := [name for name, count in uses.items() if count > 1]:
        raise UserError(f"{path}, line {number}: two columns are named '{repeated[0]}'. Rename one.")
    return number, mark, names
