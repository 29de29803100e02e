"""`embedsmith data normalize` and `embedsmith data render`: their flags."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import Any

from embedsmith.errors import UserError


def add_commands(commands: Any, source_help: str) -> None:
    normalize = commands.add_parser("normalize", help="write a Normalized Arrow bundle, which training maps")
    flag = normalize.add_argument
    given = normalize.add_mutually_exclusive_group(required=True).add_argument
    given("--data-dir-list", nargs="+", metavar="SOURCE", help=source_help)
    given("--config", type=path, metavar="FILE", help="an AutoModel YAML file, for its dataset.data_dir_list")
    flag("-o", "--output-dir", type=path, required=True, metavar="FOLDER")
    flag("--samples-per-shard", type=_positive, metavar="N", help="questions in a file (default: 10000)")
    flag("--docs-per-shard", type=_positive, metavar="N", help="passages in a file (default: 10000)")
    flag("--seed", type=int, help="for a source's num_samples (default: 42)")
    flag("--max-samples", type=_positive, metavar="N", help="keep the first N rows of each source")
    flag("--jpeg-quality", type=_quality, metavar="Q", help="for images in other formats (default: 95)")
    flag("--whole-corpus", action="store_true", help="also keep the passages that no row names")
    flag("--resume", action="store_true", help="keep the finished shards of an interrupted run")
    flag("--append", action="store_true", help="add the sources to the bundle that is there")
    part = normalize.add_mutually_exclusive_group().add_argument
    part("--workers", type=_positive, default=1, metavar="N", help="sources to write at once (default: 1)")
    part("--source-index", type=int, metavar="I", help="write only this source, counted from 0")
    part("--finalize-sources", action="store_true", help="finish a bundle written with --source-index")
    normalize.set_defaults(run=_normalize)

    render = commands.add_parser("render", help="turn PDF pages into a corpus of images")
    flag = render.add_argument
    flag("pdfs", metavar="PDFS", help="a PDF, or a folder with some")
    flag("-o", "--output", type=path, required=True, metavar="FOLDER", help="gets corpus.jsonl and images/")
    flag("--dpi", type=_positive, default=144, help="default: 144")
    flag("--no-text", action="store_true", help="leave out the pages' text")
    flag("--corpus-id", metavar="NAME", help="write an AutoModel corpus folder of this name instead")
    flag("--overwrite", action="store_true", help="replace the output if it is there")
    render.set_defaults(run=_render)


def path(text: str) -> Path:
    return Path(text).expanduser()


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def _quality(text: str) -> int:
    if _positive(text) > 100:
        raise argparse.ArgumentTypeError("the highest quality is 100")
    return int(text)


def _normalize(arguments: argparse.Namespace) -> int:
    from embedsmith.prepare.normalize import Options, normalize

    given = {field.name: getattr(arguments, field.name) for field in fields(Options)}
    metadata = normalize(
        arguments.data_dir_list or _configured(arguments.config),
        arguments.output_dir,
        Options(**{name: value for name, value in given.items() if value is not None}),
        resume=arguments.resume,
        append=arguments.append,
        only=arguments.source_index,
        finalize=arguments.finalize_sources,
        workers=arguments.workers,
    )
    if arguments.source_index is None:
        print(f"Wrote {arguments.output_dir}: {metadata['num_records']:,} rows")
    else:
        print(f"Wrote source {arguments.source_index}. When all are written, run with --finalize-sources.")
    return 0


def _configured(file: Path) -> Any:
    from embedsmith.overrides import read_config

    values = read_config(file)
    for section in (values, values.get("dataloader")):
        dataset = section.get("dataset") if isinstance(section, dict) else None
        if isinstance(dataset, dict) and dataset.get("data_dir_list"):
            return dataset["data_dir_list"]
    raise UserError(
        f"{file} has no dataset.data_dir_list. Add one, or name the sources with --data-dir-list."
    )


def _render(arguments: argparse.Namespace) -> int:
    from embedsmith.documents.pages import render

    summary = render(
        arguments.pdfs,
        arguments.output,
        arguments.dpi,
        not arguments.no_text,
        arguments.corpus_id,
        arguments.overwrite,
    )
    print(f"Wrote {summary['pages']:,} pages to {arguments.output}")
    return 0
