"""The flags that run a command on several ranks or on another machine."""

import argparse

from embedsmith.errors import UserError


def split_launch_flags(words: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """The launcher's flags, and the command without them."""
    return parser().parse_known_args(words)


def parser() -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    where = result.add_mutually_exclusive_group()
    where.add_argument("-r", "--run", metavar="PROFILE", help="run under this profile of env.toml and wait")
    where.add_argument("-b", "--batch", metavar="PROFILE", help="submit under this profile of env.toml")
    where.add_argument(
        "--nproc-per-node", type=int, default=1, metavar="N", help="use N ranks on this machine"
    )
    result.add_argument("-d", "--dry-run", "--stage", action="store_true", help="show the plan and stop")
    result.add_argument("--force-squash", action="store_true", help=argparse.SUPPRESS)  # NVIDIA's; no effect
    return result


def launch(flags: argparse.Namespace, command: list[str], ranks: bool) -> int | None:
    """The exit status if the flags had `command` run elsewhere; None if it is to run in this process."""
    if flags.run or flags.batch:
        from embedsmith.launch import profiles

        profile = flags.run or flags.batch
        return profiles.launch(
            command, profile, detached=bool(flags.batch), dry_run=flags.dry_run, ranks=ranks
        )
    if flags.nproc_per_node < 1 or (flags.nproc_per_node > 1 and not ranks):
        raise UserError(
            "--nproc-per-node takes 1 or more, and only for run, prep, finetune, eval, train and mine."
        )
    if flags.nproc_per_node > 1 and not flags.dry_run:
        from embedsmith.launch.torchrun import torchrun

        return torchrun(command, flags.nproc_per_node)
    return None
