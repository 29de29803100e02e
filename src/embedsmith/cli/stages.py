"""`embedsmith run`, `embedsmith embed STAGE` and `embedsmith rerank STAGE`."""

import argparse
from pathlib import Path

from embedsmith import distributed, pipeline
from embedsmith.cli import launching, show
from embedsmith.errors import UserError, did_you_mean
from embedsmith.overrides import parse_overrides

_ACTIONS = (*pipeline.STAGES, "run", "info")
_RUN_HELP = """\
common settings:
  train_data_path=PATH     your labelled pairs, in any training format or as a BEIR folder
  eval_data_path=PATH      your BEIR test set
  base_model=NAME          the model to start from
  qa_generation_model=NAME nvidia_api_base_url=URL     an LLM to write the questions

A setting goes to every stage that has it; finetune.num_epochs=1 goes to one.
`embedsmith embed STAGE --help` lists a stage's settings."""


def main(words: list[str]) -> int:
    flags, command = launching.split_launch_flags(words)
    whole = command[0] == "run"
    recipe = pipeline.rerank if command[0] == "rerank" else pipeline.embed
    action = "run" if whole else "".join(command[1:2])
    if action in ("", "-h", "--help"):
        print(show.stage_list(command[0], recipe))
        return 0
    if action not in _ACTIONS:
        raise UserError(f"There is no stage '{action}'.{did_you_mean(action, _ACTIONS)}")

    rest = command[1 if whole else 2 :]
    arguments, rest = _parser(
        command[0], action, wants_help=bool({"-h", "--help"} & set(rest))
    ).parse_known_args(rest)
    settings = {}
    if whole:
        if not rest or ("=" in rest[0] and not Path(rest[0]).exists()) or rest[0].startswith("--"):
            raise UserError("Name the documents first, as in: embedsmith run DOCS -o OUT")
        settings["corpus_dir"] = rest.pop(0)
    if arguments.output:
        settings["artifact_root"] = arguments.output
    settings |= parse_overrides(rest)

    if action == "info":
        show.info(recipe.configure(list(pipeline.STAGES), arguments.config, settings, chained=True))
        return 0
    stages = pipeline.between(arguments.first, arguments.last) if action == "run" else [action]
    estimate = flags.dry_run and action == "sdg" and not (flags.run or flags.batch)
    configs = recipe.configure(
        stages, arguments.config, settings | ({"dry_run": True} if estimate else {}), action == "run"
    )
    if (
        status := launching.launch(flags, command, action in ("prep", "finetune", "eval", "run"))
    ) is not None:
        return status
    if flags.dry_run and not estimate:
        show.settings(configs)
        return 0
    results = recipe.execute(configs)
    if distributed.rank() == 0:
        show.results(pipeline.COMMANDS[recipe.kind], configs, results)
    return 0


def _parser(command: str, action: str, wants_help: bool) -> argparse.ArgumentParser:
    name = "embedsmith run DOCS" if command == "run" else f"embedsmith {command} {action}"
    listing = wants_help and action in pipeline.STAGES
    parser = argparse.ArgumentParser(
        prog=name,
        usage=f"{name} [options] [key=value ...]",
        epilog=show.settings_help(pipeline.settings_class(action)) if listing else _RUN_HELP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        parents=[launching.parser()],
        allow_abbrev=False,
    )
    parser.add_argument("-o", "--output", metavar="OUT", help="the run's folder (the setting artifact_root)")
    parser.add_argument("-c", "--config", metavar="PROFILE|FILE", help="default, llama, or a YAML file")
    if action == "run":
        last = "export" if command == "run" else "eval"
        parser.add_argument("--from", dest="first", default="sdg", metavar="STAGE", help="default: sdg")
        parser.add_argument("--to", dest="last", default=last, metavar="STAGE", help=f"default: {last}")
    return parser
