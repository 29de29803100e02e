"""YAML files that people write: their limits, and errors that name the line."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from io import BytesIO
from pathlib import Path
from typing import Any

import yaml

from embedsmith.errors import UserError

MAX_BYTES = 1 << 20
MAX_NESTING = 32
MAX_VALUES = 100_000

_Place = tuple[str, ...]

_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([^\s${},:]+)")
_OCTAL = re.compile("0+[1-7][0-7]*")
_FIXES = {
    "octal": "Put quotes around it, or drop the leading zeros.",
    "double-quoted scalar": "Write a Windows path with / or in single quotes.",
    "start any token": "Indent with spaces, not tabs, and put quotes around a value that starts with a sign.",
    "mapping values": "Put a plain space after each key's colon, and quotes around a value that holds one.",
}


def read_yaml(path: Path, load: Callable[[BytesIO], Any] = yaml.safe_load) -> Any:
    """What `load` makes of a file that is within the limits."""
    if not path.is_file():
        raise UserError(f"There is no config file {path}. Check the path.")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES >> 20} MB, the limit for YAML. Check the path.")
    try:
        _check_structure(yaml.parse(data := path.read_bytes(), yaml.SafeLoader))
        return load(BytesIO(data))
    except yaml.reader.ReaderError as error:
        raise UserError(
            f"{path} is not UTF-8 text, at byte {error.position}. Save it again with the UTF-8 encoding."
        ) from None
    except yaml.MarkedYAMLError as error:
        cause = ", ".join(filter(None, (error.context, error.problem)))
        fix = next((fix for words, fix in _FIXES.items() if words in cause), "Correct it.")
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line} is not valid YAML: {cause}. {fix}") from None
    except (ValueError, OSError) as error:  # the date 2024-13-45, or to OmegaConf a lone value
        raise UserError(f"{path} is not a valid YAML config: {str(error).splitlines()[0]}") from None


def _check_structure(events: Iterable[Any]) -> None:
    """An alias counts as all that it stands for."""
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    count = 0
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            sizes[event.anchor] = MAX_VALUES  # it may not hold itself
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = count - start
        elif isinstance(event, yaml.ScalarEvent) and not event.style and _OCTAL.fullmatch(event.value):
            raise _refusal(f"{event.value} would be read as an octal number", event)
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_NESTING:
            raise _refusal(f"it nests more than {MAX_NESTING} deep", event)
        if count > MAX_VALUES:
            raise _refusal(f"with its aliases, it has more than {MAX_VALUES:,} values", event)


def _refusal(problem: str, event: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)


def check_references(values: Mapping[str, Any], path: Path) -> None:
    """Refuse `${key}` references that loop or multiply, which OmegaConf would follow without a bound."""
    flat = dict(_flattened(values, ()))
    pending: list[_Place] = [()]
    size = 0
    while pending:
        if isinstance(value := flat.get(place := pending.pop()), str):
            size += len(value)
            for dots, name in _REFERENCE.findall(value):
                pending.append((*place[: -len(dots)], *re.findall(r"[^.\[\]]+", name)))
        else:
            pending += [(*place, str(key)) for key in _keys(value)]
        if (size := size + 1) > MAX_BYTES:
            raise UserError(
                f"{path}, key '{'.'.join(place)}': the ${{...}} references form a loop, or come to more than "
                f"{MAX_BYTES >> 20} MB. Write the values out."
            )


def _keys(value: Any) -> Iterable[Any]:
    return value if isinstance(value, Mapping) else range(len(value)) if isinstance(value, list) else ()


def _flattened(value: Any, place: _Place) -> Iterator[tuple[_Place, Any]]:
    yield place, value
    for key in _keys(value):
        yield from _flattened(value[key], (*place, str(key)))
