"""`embedsmith data`: check, audit, convert, unroll and normalize training data."""

import argparse
from collections import Counter
from collections.abc import Mapping
from statistics import median
from typing import TYPE_CHECKING

from embedsmith.cli.bundles import add_commands, path
from embedsmith.errors import UserError

if TYPE_CHECKING:
    from embedsmith.prepare.audit import Findings

_SOURCE = (
    "corpus-ID JSON, inline JSONL, CSV, TSV, Parquet, a BEIR folder or qrels file, "
    "a Normalized Arrow bundle, or hf://org/dataset"
)
_OUTPUT = "a .json (corpus-ID), .jsonl (inline), .csv or .tsv file, or a folder for BEIR"


def main(argv: list[str]) -> int:
    """Run the words after `embedsmith data`. Returns 1 when an audit leaves problems."""
    arguments = _parser().parse_args(argv)
    return arguments.run(arguments)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="embedsmith data", description="Inspect and convert training data.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    check = commands.add_parser("check", help="read the data as training would, and describe it")
    check.add_argument("sources", nargs="+", metavar="SOURCE", help=_SOURCE)
    check.set_defaults(run=_check)

    audit = commands.add_parser("audit", help="look for false, repeated and missing negatives")
    audit.add_argument("source", help=_SOURCE)
    audit.add_argument(
        "--n-passages",
        "--n_passages",
        type=int,
        default=5,
        metavar="N",
        help="passages in a group (default: 5)",
    )
    audit.add_argument(
        "--original", metavar="SOURCE", help="the data before mining: more known positives, and lost fields"
    )
    audit.add_argument(
        "--corpus", type=path, action="append", metavar="FOLDER", help="use this corpus, not the one named"
    )
    audit.add_argument("--repair", type=path, metavar="OUTPUT", help=f"write a repaired copy: {_OUTPUT}")
    audit.add_argument("--drop-short", action="store_true", help="leave out rows with too few negatives")
    audit.set_defaults(run=_audit)

    convert = commands.add_parser("convert", help="write the data in another format")
    convert.add_argument("source", help=_SOURCE)
    convert.add_argument("output", type=path, help=_OUTPUT)
    convert.add_argument(
        "--split", choices=("train", "dev", "test"), default="train", help="the qrels file of a BEIR output"
    )
    convert.set_defaults(run=_convert)

    unroll = commands.add_parser("unroll", help="give each positive a row of its own")
    unroll.add_argument("source", help=_SOURCE)
    unroll.add_argument("-o", "--output", type=path, help="default: the input's name with the suffix")
    unroll.add_argument("--suffix", default="_unrolled", help="default: _unrolled")
    unroll.set_defaults(run=_unroll)

    for command in (audit, convert, unroll):
        command.add_argument("--overwrite", action="store_true", help="replace the output if it is there")
    add_commands(commands, _SOURCE)
    return parser


def _check(arguments: argparse.Namespace) -> int:
    from embedsmith.formats.copies import question_numbers
    from embedsmith.formats.sources import locate
    from embedsmith.formats.training import as_training_set
    from embedsmith.records import ImagePassage, column, text_of

    for name in arguments.sources:
        source = locate(name)
        data = as_training_set((source.mapped or source.read)())
        if not data.questions:
            raise UserError(f"{name} holds no questions.")
        images = _decoded_images(data.passages, name)
        distinct = max(question_numbers(data.questions)) + 1
        origins = Counter(column(data.questions, "origin"))
        print(f"{name}: valid ({source.format})")
        print(f"  rows       {len(data.questions):,}, with {distinct:,} distinct questions")
        print(f"  origins    {', '.join(f'{count:,} {origin}' for origin, count in origins.items())}")
        print(f"  passages   {len(data.passages):,}" + (f", {images:,} of them images" if images else ""))
        for kind in ("positives", "negatives"):
            sizes = list(map(len, column(data.questions, kind)))
            print(f"  {kind}  {min(sizes)} to {max(sizes)} a row, median {median(sizes):g}")
        first = data.questions[0]
        answer = data.passages[first.positives[0]]
        kind = "an image, " if isinstance(answer, ImagePassage) else ""
        print(f"  first row  {first.text[:60]!r} -> {kind}{text_of(answer)[:60]!r}")
    return 0


def _decoded_images(passages: Mapping[str, str], name: str) -> int:
    """Reading checks only their headers, which a file that was cut short passes."""
    from embedsmith.formats.images import decode_image
    from embedsmith.progress import progress
    from embedsmith.records import ImagePassage

    count = 0
    with progress("Checking passages", len(passages)) as advance:
        for key, passage in passages.items():
            if isinstance(passage, ImagePassage):
                decode_image(passage.read(), f"{name}: the image '{key}'")
                count += 1
            advance(1)
    return count


def _audit(arguments: argparse.Namespace) -> int:
    from embedsmith.formats.sources import locate
    from embedsmith.formats.writing import write_dataset
    from embedsmith.prepare.audit import audit

    source = locate(arguments.source, arguments.corpus)
    original = locate(arguments.original) if arguments.original else None
    dataset = source.read()
    findings, repaired = audit(
        dataset, arguments.n_passages, original.read() if original else None, arguments.drop_short
    )
    _show(arguments.source, len(dataset.examples), findings)
    if arguments.repair:
        if not repaired.examples:
            raise UserError(f"No row of {arguments.source} would be left, so nothing was written.")
        inputs = source.files + (original.files if original else [])
        write_dataset(repaired, arguments.repair, arguments.overwrite, inputs)
        findings, _ = audit(repaired, arguments.n_passages)
        _show(f"Wrote {arguments.repair}", len(repaired.examples), findings)
        if findings.counts:
            print("What is left takes another `embedsmith mine`, a smaller --n-passages or --drop-short.")
    elif findings.counts:
        print("Add --repair OUTPUT to write a repaired copy.")
    return int(bool(findings.counts))


def _show(name: str, rows: int, findings: "Findings") -> None:
    total = findings.counts.total()
    print(f"{name}: {rows:,} rows, {f'{total:,}' if total else 'no'} problem{'s' * (total != 1)}")
    for problem, count in findings.counts.items():
        print(f"  {count:,} {problem.value}")
        for place in findings.places[problem]:
            print(f"      {place}")


def _convert(arguments: argparse.Namespace) -> int:
    from embedsmith.formats.sources import locate
    from embedsmith.formats.writing import output_format, write_dataset

    output_format(arguments.output)
    source = locate(arguments.source)
    dataset = source.read()
    write_dataset(dataset, arguments.output, arguments.overwrite, source.files, arguments.split)
    print(f"Wrote {arguments.output} from {len(dataset.examples):,} rows")
    return 0


def _unroll(arguments: argparse.Namespace) -> int:
    from embedsmith.formats.sources import locate
    from embedsmith.formats.writing import write_dataset

    source, given = locate(arguments.source), path(arguments.source)
    if not arguments.output and (not given.is_file() or source.format == "BEIR"):
        raise UserError(f"Name the file to write with -o: {arguments.source} is not a single training file.")
    output = arguments.output or given.parent / f"{given.stem}{arguments.suffix}{given.suffix}"
    dataset = source.read()
    unrolled = dataset.unrolled()
    write_dataset(unrolled, output, arguments.overwrite, source.files)
    print(f"Wrote {output}: {len(dataset.examples):,} rows became {len(unrolled.examples):,}")
    return 0
