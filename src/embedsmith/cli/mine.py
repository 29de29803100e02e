"""`embedsmith mine`, with the flags of AutoModel's miner."""

import argparse
from pathlib import Path

from embedsmith import distributed
from embedsmith.cli import launching, show
from embedsmith.errors import UserError
from embedsmith.overrides import merged, parse_overrides, read_config
from embedsmith.prepare.mine import MineConfig, mine


def main(words: list[str]) -> int:
    flags, words = launching.split_launch_flags(words)
    parser = argparse.ArgumentParser(
        prog="embedsmith mine",
        usage="embedsmith mine [--config FILE] [--mining.key value ...]",
        epilog=show.settings_help(MineConfig),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        parents=[launching.parser()],
        allow_abbrev=False,
    )
    parser.add_argument(
        "-c", "--config", type=Path, metavar="FILE", help="a YAML file with a `mining` section"
    )
    arguments, rest = parser.parse_known_args(words)
    values: dict[str, object] = {}
    for layer in (read_config(arguments.config) if arguments.config else {}, parse_overrides(rest)):
        layer.pop("dist_env", None)  # the back end follows from the device
        if not isinstance(section := layer.pop("mining", None) or {}, dict):
            raise UserError("'mining' is a section. Write its settings as --mining.key value.")
        values = merged(values, layer | section)
    config = MineConfig.of(values)
    if (status := launching.launch(flags, ["mine", *words], ranks=True)) is not None:
        return status
    if flags.dry_run:
        show.settings({"mining": config})
    elif (summary := mine(config)) and distributed.rank() == 0:
        show.values(summary)
    return 0
