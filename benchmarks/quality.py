"""Search quality of the shipped defaults, on queries that people wrote.

    python benchmarks/quality.py DATA RUNS [--labels] [--collections NAME ...] [--documents N] [key=value ...]

DATA holds a BEIR folder, or a zip of one, for each collection. Each goes through `embedsmith run`, with its
test queries as eval_data_path and, with --labels, its qrels/train.tsv as train_data_path. Settings are
passed on. --documents shrinks a larger corpus to its judged documents and random others, which saves time
and raises every score. A run that is finished under RUNS is read, not repeated.
"""

import argparse
import json
import random
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

HEADING = (
    "| collection | base | tuned | change (95% interval) | BM25 | hybrid | hybrid over tuned | dev change "
    "| minutes |"
)


def collections(data, runs, names, labels):
    for archive in data.glob("*.zip"):
        if not (runs / "data" / archive.stem).exists() and archive.stem in (names or [archive.stem]):
            shutil.unpack_archive(archive, runs / "data" / archive.stem)
    files = [*data.glob("*/qrels/test.tsv"), *(runs / "data").glob("**/qrels/test.tsv")]
    found = {file.parents[1].name: file.parents[1] for file in sorted(files)}
    if missing := set(names or ()) - found.keys():
        sys.exit(f"{data} has no BEIR folder named {', '.join(sorted(missing))}.")
    return [
        found[name] for name in names or found if not labels or (found[name] / "qrels/train.tsv").exists()
    ]


def shrunk(folder, runs, count):
    rows = (folder / "corpus.jsonl").read_bytes().splitlines()
    if len(rows) <= count:
        return folder
    judged = {
        line.split("\t")[1] for file in folder.glob("qrels/*.tsv") for line in file.read_text().splitlines()
    }
    random.Random(0).shuffle(rows)
    rows.sort(key=lambda row: json.loads(row)["_id"] not in judged)
    small = shutil.copytree(
        folder, runs / "shrunk" / f"{folder.name}-{count}", dirs_exist_ok=True, copy_function=shutil.copyfile
    )
    (small / "corpus.jsonl").write_bytes(b"\n".join(sorted(rows[: max(count, len(judged))])))
    return small


def measure(folder, out, labels, settings):
    """The run's results, finetune's summary, and the minutes from the start until the model was chosen."""
    command = [sys.executable, "-m", "embedsmith", "run", folder / "corpus.jsonl", "-o", out]
    command += [f"eval_data_path={folder}", *[f"train_data_path={folder}"] * labels, *settings]
    manifest, clock = out / ".embedsmith/finetune.json", out / "minutes.json"
    start = time.time()
    subprocess.run(command, check=True, stdout=sys.stderr)
    if (trained := manifest.stat().st_mtime) > start:
        clock.write_text(json.dumps((trained - start) / 60))
    results, finetune, minutes = (
        json.loads(file.read_bytes()) for file in (out / "eval_results.json", manifest, clock)
    )
    return results, finetune["summary"], minutes


def row(name, results, finetune, minutes):
    score = {system: results[system]["NDCG"]["NDCG@10"] for system in ("base", "finetuned", "bm25", "hybrid")}

    def change(after, before):
        each = results["_comparisons"][f"{after}_vs_{before}"]["NDCG@10"]
        return "{:+.1%} ({:+.1%} to {:+.1%})".format(
            *(each[key] / score[before] for key in ("delta", "low", "high"))
        )

    dev = finetune.get("dev")
    cells = [
        name,
        f"{score['base']:.3f}",
        f"{score['finetuned']:.3f}",
        "base kept" if finetune["selected"] == "base" else change("finetuned", "base"),
        f"{score['bm25']:.3f}",
        f"{score['hybrid']:.3f}",
        change("hybrid", "finetuned"),
        f"{dev['delta'] / dev['base']:+.1%}" if dev and dev["base"] else "none",
        f"{minutes:.1f}",
    ]
    return f"| {' | '.join(cells)} |", score["finetuned"] / score["base"] - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--labels", action="store_true")
    parser.add_argument("--collections", nargs="+")
    parser.add_argument("--documents", type=int)
    settings = [word for word in sys.argv[1:] if re.match(r"[\w.]+=", word)]
    options = parser.parse_args([word for word in sys.argv[1:] if word not in settings])

    rows = []
    for folder in collections(options.data, options.runs, options.collections, options.labels):
        folder = shrunk(folder, options.runs, options.documents) if options.documents else folder
        out = options.runs / f"{folder.name}{'-labels' * options.labels}"
        rows.append(row(folder.name, *measure(folder, out, options.labels, settings)))
    print(HEADING, "|---" * (HEADING.count("|") - 1) + "|", *(line for line, _ in rows), sep="\n")
    print(f"\nMean change in nDCG@10: {sum(gain for _, gain in rows) / max(1, len(rows)):+.1%}")


if __name__ == "__main__":
    main()
