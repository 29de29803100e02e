"""`embedsmith train`: a training run from a NeMo AutoModel config."""

import argparse
import os
from pathlib import Path

from embedsmith import distributed
from embedsmith.cli import launching, show
from embedsmith.errors import UserError
from embedsmith.nemo.automodel import read_train_config
from embedsmith.nemo.model_defaults import with_model_defaults
from embedsmith.overrides import parse_overrides
from embedsmith.train.config import TrainConfig
from embedsmith.train.stage import train

_HELP = """\
Any key of the file can be set as --section.key value, as in --optimizer.lr 1e-5. Also:
  --batching passages    batch similar passages with all their questions, in place of fixed groups
  --overwrite            delete another run's checkpoints in checkpoint.checkpoint_dir
  --device cpu           train here; without it and --nproc-per-node, every GPU is used
--dry-run lists our other settings, which are taken by these names too."""


def main(argv: list[str]) -> int:
    argv = [word.replace("_", "-") if word.startswith("--nproc_per_node") else word for word in argv]
    flags, words = launching.split_launch_flags(argv)
    path, overrides = _arguments(words)
    config = read_train_config(path, parse_overrides(overrides))
    if "LOCAL_RANK" not in os.environ:  # else a launcher has started this rank already
        chosen = flags.run or flags.batch or any(word.startswith("--nproc-per-node") for word in argv)
        if not chosen and not flags.dry_run and config.device in (None, "cuda"):
            import torch

            flags.nproc_per_node = max(1, torch.cuda.device_count())
        if (status := launching.launch(flags, ["train", *words], ranks=True)) is not None:
            return status
    if flags.dry_run:
        if distributed.rank() == 0:
            _show_plan(config, max(flags.nproc_per_node, distributed.size()))
        return 0
    train(with_model_defaults(config))
    if distributed.rank() == 0 and config.save_checkpoints:
        print(f"Model: {config.checkpoint_dir}/LATEST/model/consolidated")
    return 0


def _arguments(words: list[str]) -> tuple[Path, list[str]]:
    parser = argparse.ArgumentParser(
        prog="embedsmith train",
        usage="embedsmith train CONFIG.yaml [--nproc-per-node N] [--section.key value ...] [--dry-run]",
        epilog=_HELP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        parents=[launching.parser()],
        allow_abbrev=False,
    )
    parser.add_argument("-c", "--config", metavar="FILE", help="the config, if it is not the first argument")
    arguments, rest = parser.parse_known_args(words)
    if not arguments.config and (not rest or rest[0].startswith("-")):
        raise UserError("Name the config first: embedsmith train CONFIG.yaml [--section.key value ...]")
    return Path(arguments.config or rest.pop(0)).expanduser(), rest


def _show_plan(config: TrainConfig, ranks: int) -> None:
    plan: dict[str, object] = {"kind": config.kind, "ranks": ranks}
    if config.grouped:
        pool = (config.local_batch_size or 1) * ranks if config.in_batch_negatives else 1
        plan["negatives_per_query"] = (config.train_n_passages or 5) * pool - 1
    by_model = ["l2_normalize"] if config.kind == "embedder" else ["score_temperature"]
    plan["left_to_the_model"] = [
        name for name in ("pooling", "is_causal", *by_model) if getattr(config, name) is None
    ]
    show.values({"plan": plan})
    show.settings({"train": config})
