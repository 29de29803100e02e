"""The `key=value` words and YAML files that fill the settings, each laid over the one before."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from embedsmith.errors import UserError, masked_keys


def parse_overrides(words: Sequence[str]) -> dict[str, Any]:
    """Read `a.b=1`, `--a.b 1`, `--a.b=1`, `--flag` and `--no-flag` into nested values."""
    values: dict[str, Any] = {}
    pending = list(words)
    while pending:
        word = pending.pop(0)
        key, equals, text = word.partition("=")
        if key.startswith("--"):
            key = key[2:].replace("-", "_")
            if not equals and pending and not _starts_setting(pending[0]):
                text = pending.pop(0)
            elif not equals:
                key, text = (key[3:], "false") if key.startswith("no_") else (key, "true")
        elif not equals or not key:
            raise UserError(
                f"Cannot read '{masked_keys(word)}'. Write a setting as key=value or --key value."
            )
        value = _parse_value(text)
        for part in reversed(key.split(".")):
            value = {part: value}
        values = merged(values, value)
    return values


def _starts_setting(word: str) -> bool:
    key, equals, _ = word.partition("=")
    return word.startswith("--") or (bool(equals) and key.replace(".", "_").isidentifier())


def _parse_value(text: str) -> Any:
    """Null, booleans, numbers, lists and maps as YAML writes them. All else stays text, spaces included."""
    import yaml

    try:
        value = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError):
        return text
    if len(text) > 1 and text[0] + text[-1] in ("[]", '""', "''"):
        return value
    if text[:1] == "{" and isinstance(value, dict) and None not in value.values():
        return value
    if text.lower() in ("null", "true", "false") or (type(value) in (int, float) and str(value) == text):
        return value
    return text


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes` laid over it, section by section."""
    result = dict(base)
    for key, value in changes.items():
        both_sections = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both_sections else value
    return result


def read_config(path: Path, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A YAML file under `overrides`, with its `defaults:` files inherited and `${...}` filled in."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    from embedsmith.yaml_files import check_references

    try:
        check_references(written := merged(_inherited(path, ()), overrides or {}), path)
        config = OmegaConf.create(written)
        values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(f"{path}, key '{error.full_key}': {str(error).splitlines()[0]}") from None
    return values


def _inherited(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    from omegaconf import OmegaConf

    from embedsmith.yaml_files import read_yaml

    if path.resolve() in children:
        raise UserError(f"{path} inherits from itself. Remove the loop in 'defaults'.")
    values: Any = read_yaml(path, lambda file: OmegaConf.to_container(OmegaConf.load(file)))
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold 'key: value' lines, not a list.")
    parents = values.pop("defaults", None) or []
    result: dict[str, Any] = {}
    for parent in parents if isinstance(parents, list) else [parents]:
        file_name = str(parent) if str(parent).endswith((".yaml", ".yml")) else f"{parent}.yaml"
        result = merged(result, _inherited(path.parent / file_name, (*children, path.resolve())))
    return merged(result, values)
