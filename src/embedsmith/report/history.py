"""What the earlier stages left in a run's folder: summaries, training logs, and the settings given."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from embedsmith.artifacts import Output, Summary
from embedsmith.layout import Layout
from embedsmith.models.source import follow_pointers, read_json
from embedsmith.overrides import parse_overrides
from embedsmith.settings import Settings, StageSettings
from embedsmith.storage import STATE_DIR, read_log, read_stored, write_json

FORMAT_VERSION = 1

_EARLIER_STAGES = ("sdg", "prep", "finetune")
_UNREPEATED = {"kind", "overwrite", "artifact_root"}
_FREE_FORM = ("wandb", "llm_extra_body")  # a key could be anywhere in these


@dataclass(frozen=True)
class History:
    """Every part is empty where its stage has not run."""

    sdg: Summary = field(default_factory=dict)
    prep: Summary = field(default_factory=dict)
    finetune: Summary = field(default_factory=dict)
    training: list[dict[str, Any]] = field(default_factory=list)
    validation: list[dict[str, Any]] = field(default_factory=list)
    origin: dict[str, Any] = field(default_factory=dict)  # the last checkpoint's origin.json
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # by stage


def given(config: Settings) -> dict[str, Any]:
    """The settings that were set, without any that could hold a key."""
    values = config.model_dump(mode="json", exclude_unset=True, exclude=_UNREPEATED)
    return {key: "OMITTED" if value and key in _FREE_FORM else value for key, value in values.items()}


def record_settings(stage: str, config: StageSettings) -> None:
    """Note what a stage that has just finished was given, for the report's commands."""
    if stage in _EARLIER_STAGES and (root := config.artifact_root).is_dir():
        path, record = _settings_path(root, stage), {"version": FORMAT_VERSION, "settings": given(config)}
        if read_stored(path, FORMAT_VERSION) != record:
            write_json(path, record)


def read_history(root: Path, finetune: Summary) -> History:
    """The history of the model that the summary `finetune` describes."""
    if not finetune:
        return History()
    layout = Layout(root)
    stored = {
        stage: read_stored(_settings_path(root, stage), FORMAT_VERSION, settings=dict)
        for stage in _EARLIER_STAGES
    }
    settings = {stage: each["settings"] for stage, each in stored.items() if each}

    def folder(stage: str, key: str, default: Path) -> Path:
        return Path(settings.get(stage, {}).get(key) or default)

    checkpoints = folder("finetune", "checkpoint_dir", layout.checkpoints)
    return History(
        Output(folder("sdg", "output_dir", layout.sdg), "sdg", []).summary() or {},
        Output(folder("prep", "output_dir", layout.prep), "prep", []).summary() or {},
        finetune,
        read_log(checkpoints / "training.jsonl"),
        read_log(checkpoints / "validation.jsonl"),
        read_json(follow_pointers(checkpoints / "LATEST") / "origin.json"),
        settings,
    )


def command(kind: str, stage: str, settings: Mapping[str, Any]) -> list[str]:
    """The command's start, then each setting, quoted for a shell."""
    words = [f"embedsmith {'embed' if kind == 'embedder' else 'rerank'} {stage} -o OUT"]
    for key, value in settings.items():
        plain = isinstance(value, str) and parse_overrides([f"{key}={value}"]) == {key: value}
        words.append(f"{key}={shlex.quote(value if plain else json.dumps(value, ensure_ascii=False))}")
    return words


def _settings_path(root: Path, stage: str) -> Path:
    return root / STATE_DIR / f"{stage}.settings.json"
