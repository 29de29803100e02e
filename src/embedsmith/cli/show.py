"""What the commands print."""

import json
import shlex
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from embedsmith.artifacts import Summary
from embedsmith.pipeline import STAGES
from embedsmith.settings import Settings


def results(command: str, configs: Mapping[str, Any], summaries: Mapping[str, Summary]) -> None:
    sdg = summaries.get("sdg", {})
    for item in sdg.get("preview", ()):
        print(f"{item['question']}\n    {item['source']}: {textwrap.shorten(item['passage'], 300)}\n")
    if "estimate" in sdg:
        values(sdg["estimate"])
    elif len(configs) == 1 and configs.keys() & {"sdg", "prep", "export"} and "preview" not in sdg:
        values(next(iter(summaries.values())))
    if "eval" in summaries:
        _evaluation(summaries["eval"], brief=len(configs) > 1)
        print(f"Report:   {configs['eval'].output.folder / 'report.html'}")
    if "finetune" in summaries and "deploy" not in summaries:
        layout = configs["finetune"].layout
        kept = " (the base model)" * (summaries["finetune"].get("selected") == "base")
        print(f"Model:    {layout.model}{kept}")
        if command == "embed" and layout.train_data.is_file():
            print(f'Try it:   embedsmith search {shlex.quote(str(layout.root))} "a question"')
        print(f"Serve it: embedsmith {command} deploy {shlex.quote(f'model_dir={layout.root}')}")


def _evaluation(results: Summary, brief: bool) -> None:
    """Each metric for each system, then the main comparison. `brief` keeps only the headline's cut-off."""
    metadata = results["_metadata"]
    repeats = {"finetuned"} if metadata["finetuned_is_base"] else ()
    systems = [name for name in results if not name.startswith("_") and name not in repeats]
    changes = results["_comparisons"].get("_vs_".join(metadata["compared"] or ()))
    rows = [
        ["metric", *systems, *([f"{' - '.join(metadata['compared'])} (95% interval)"] if changes else ())]
    ]
    for section, metrics in results[systems[0]].items():
        for metric in metrics:
            if not brief or metric.partition("@")[2] == metadata["headline"].partition("@")[2]:
                rows.append([metric, *(f"{results[name][section][metric]:.3f}" for name in systems)])
                if changes:
                    rows[-1].append("{delta:+.3f} ({low:+.3f} to {high:+.3f})".format(**changes[metric]))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print()
    for row in rows:
        cells = [cell.rjust(width) for cell, width in zip(row[1:], widths[1:], strict=True)]
        print("  ".join([row[0].ljust(widths[0]), *cells]))
    print("", *metadata["verdict"], "", sep="\n")


def values(summary: Mapping[str, Any]) -> None:
    import yaml

    print(yaml.safe_dump(dict(summary), sort_keys=False, allow_unicode=True), end="")


def settings(configs: Mapping[str, Settings]) -> None:
    """The resolved settings, as YAML. Keys are masked."""
    values({stage: config.model_dump(mode="json", exclude={"kind"}) for stage, config in configs.items()})


def info(configs: Mapping[str, Any]) -> None:
    """Where each stage writes and whether it has, and what this machine offers."""
    import torch

    for stage, config in configs.items():
        if hasattr(config, "output"):
            state = "not run yet" if config.output.summary() is None else "has run"
            print(f"{stage:9} {state:12} {config.output.folder}")
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    print(f"\nbase model: {configs['finetune'].model}\nprofiles: default, llama")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, GPUs: {', '.join(gpus) or 'none'}")


def stage_list(command: str, recipe: object) -> str:
    lines = [f"  {name:9} {getattr(recipe, name).__doc__}" for name in STAGES]
    lines += [
        "  run       Several stages in a row: --from sdg --to eval.",
        "  info      What has run, and where.",
    ]
    return "\n".join([f"usage: embedsmith {command} STAGE [-c PROFILE|FILE] [key=value ...]\n", *lines])


def described(settings_class: type[Settings]) -> Iterator[tuple[str, str, str]]:
    """Each setting's name, its default as it would be typed, and its help."""
    for name, field in settings_class.model_fields.items():
        if name != "kind":
            default = None if field.is_required() else field.get_default(call_default_factory=True)
            typed = "" if default is None else json.dumps(default, default=str).strip('"')
            yield name, typed, " ".join((field.description or "").split())


def settings_help(settings_class: type[Settings]) -> str:
    entries = [
        f"  {name}={default}\n" + textwrap.fill(text, 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
        for name, default, text in described(settings_class)
    ]
    return "\n".join(["settings:", *entries])
