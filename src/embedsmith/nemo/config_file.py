"""An AutoModel config as flat, dotted keys, each of which must be accounted for."""

import ast
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from embedsmith.errors import UserError, did_you_mean
from embedsmith.yaml_files import read_yaml

_LOADERS = ("dataloader", "validation_dataloader")
_SECTIONS = {
    *_LOADERS,
    *(f"{loader}.{part}" for loader in _LOADERS for part in ("dataset", "collate_fn")),
    *("recipe", "model", "tokenizer", "dataset", "validation_dataset", "optimizer", "lr_scheduler", "peft"),
    *("step_scheduler", "clip_grad_norm", "checkpoint", "distributed", "dist_env", "wandb"),
    *("teacher_model", "freeze_config", "distill_loss", "mse_loss", "score_loss", "intermediate_loss"),
    *("infonce_loss", "infonce_distill_loss", "compile"),
}
_VARIABLE = re.compile(r"\$\{\s*+(?:oc\.env:)?([^,{}]+)(?:,([^}]{0,4096}))?\}|\$([A-Za-z_]\w*)")
_DEEPEST_VALUE = 2  # a list of {path, num_samples}


class Keys:
    """The keys of a file under its overrides. Reading a key marks it as known."""

    def __init__(self, path: Path, overrides: Mapping[str, Any]) -> None:
        self.path = path
        self._values: dict[str, Any] = {}
        self._sections: set[str] = set()
        self._known: set[str] = set()
        self._spelled: dict[str, str] = {}
        for layer in (_load(path), overrides):
            self._add(layer, "")
        for loader in _LOADERS:
            self._lift(f"{loader}.dataset", loader.replace("dataloader", "dataset"))

    def get(self, key: str, default: Any = None) -> Any:
        """The value with environment variables filled in; `default` only if the key is absent."""
        self._known.add(key)
        return self._expanded(key, self._values[key], 0) if key in self._values else default

    def has(self, key: str) -> bool:
        return key in self._values or key in self._sections

    def section(self, name: str) -> dict[str, Any]:
        return {key.removeprefix(f"{name}."): self.get(key) for key in self._under(name)}

    def ignore(self, section: str, names: str) -> None:
        self._known.update(f"{section}.{name}".removeprefix(".") for name in names.split())

    def require(self, key: str, allowed: tuple[Any, ...], fix: str) -> None:
        """Refuse a value that asks for something that we cannot do."""
        if (value := self.get(key)) is not None and value not in allowed:
            raise self.error(key, f"{str(value)[:100]} is not supported. {fix}")

    def pinned(self, model: Any, revision: Any) -> Any:
        """A model's name with its revision, which a folder does not have."""
        return f"{model}@{revision}" if model and revision and not Path(str(model)).exists() else model

    def check_all_known(self) -> None:
        for key in self._values:
            if key not in self._known:
                raise self.error(key, f"unknown key.{did_you_mean(key, sorted(self._known))}")

    def error(self, key: str, message: str) -> UserError:
        return UserError(f"{self.path}, key '{self._spelled.get(key, key)}': {message}")

    def _under(self, name: str) -> list[str]:
        return [key for key in self._values if key.startswith(f"{name}.")]

    def _add(self, values: Mapping[Any, Any], prefix: str) -> None:
        for name, value in values.items():
            key = f"{prefix}{name}"
            if key not in _SECTIONS:
                self._values[key] = value
            elif isinstance(value, Mapping):
                self._sections.add(key)
                self._add(value, f"{key}.")
            elif value in (None, "none", "None"):
                self._sections.discard(key)
                for inside in self._under(key):
                    del self._values[inside]
            elif key == "compile":  # our own setting has this name too
                self._values["compile.enabled"] = value
            elif key == "recipe" or key.endswith("_fn"):
                self._values[f"{key}._target_"] = value
                self._spelled[f"{key}._target_"] = key
            else:
                raise self.error(key, f"this is a section. Set its keys, as in --{key}.KEY VALUE.")

    def _lift(self, nested: str, top: str) -> None:
        """Older configs keep the dataset inside its loader. A whole top-level one takes its place."""
        replaced = f"{top}._target_" in self._values
        for old in self._under(nested):
            new, value = top + old.removeprefix(nested), self._values.pop(old)
            if not replaced and new not in self._values:
                self._values[new], self._spelled[new] = value, old
                self._sections.add(top)

    def _expanded(self, key: str, value: Any, depth: int) -> Any:
        if isinstance(value, list | tuple | dict) and depth == _DEEPEST_VALUE:
            raise self.error(key, "this value is nested too deeply. Use a plain value or a list.")
        if isinstance(value, list | tuple):
            return [self._expanded(key, item, depth + 1) for item in value]
        if isinstance(value, dict):
            return {name: self._expanded(key, item, depth + 1) for name, item in value.items()}
        if not isinstance(value, str):
            return value

        def from_environment(match: re.Match[str]) -> str:
            name = (match[1] or match[3]).strip()
            if (text := os.environ.get(name, match[2] and match[2].strip())) is None:
                raise self.error(key, f"the environment variable {name} is not set. Set it.")
            return text

        return _literal(_VARIABLE.sub(from_environment, value))


def _literal(text: str) -> Any:
    """AutoModel reads text as Python would, which is how `none` and `5e-6` get their meaning."""
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        value = ast.literal_eval(text.capitalize() if text in ("none", "true", "false") else text[:1000])
        if value is None or type(value) in (bool, int, float, list, tuple):
            return value
    return text


def _load(path: Path) -> dict[Any, Any]:
    if not isinstance(values := read_yaml(path), dict):
        raise UserError(f"{path} must hold 'key: value' lines, such as 'recipe: TrainBiEncoderRecipe'.")
    return values
