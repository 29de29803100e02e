"""Time and peak memory of each stage as the corpus grows, with a tiny encoder and synthetic passages.

    python benchmarks/scale.py 10000 100000 1000000

Each stage is the real command, in a process of its own, on one thread. The encoder is so small that what
shows is everything around it. Stages share one run folder, so a passage is embedded once for each model: by
prep for the base model, and by finetune for the tuned one. finetune-cutouts, which trains on prep's output,
leaves out the choice of model, as finetune has measured that.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from itertools import islice, product
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psutil

WORDS_IN_PASSAGE = 40
PASSAGES_IN_FILE = 10
GROUP = 5  # a bundle's question names this many passages, so that together they name all
PASSAGES_FOR_A_PAIR = 100
CUTOUTS = 16_000
STEPS = 20
STAGES = ("normalize", "sdg", "sdg-folder", "prep", "finetune", "eval", "finetune-cutouts")

SYLLABLES = [first + second for first in "bdfgklmnprstvz" for second in "aeiou"]
VOCABULARY = np.array(["".join(parts) for parts in islice(product(SYLLABLES, repeat=3), 0, None, 11)], object)


def make_model(folder: Path) -> None:
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", *VOCABULARY])}
    backend = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]", model_max_length=64).save_pretrained(
        folder
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    BertModel(BertConfig(vocab_size=len(vocabulary), max_position_embeddings=64, **sizes)).save_pretrained(
        folder
    )


def make_data(folder: Path, count: int, with_files: bool) -> None:
    """A corpus with Zipf's word frequencies, rows for a bundle, fewer rows for prep, and Markdown files."""
    rng = np.random.default_rng(0)
    weights = 1 / (10 + np.arange(len(VOCABULARY)))
    for name in ("corpus", "docs"):
        (folder / name).mkdir(parents=True)
    (folder / "corpus/merlin_metadata.json").write_text('{"class": "TextQADataset", "corpus_id": "corpus"}')
    with ExitStack() as stack:
        corpus, groups, pairs = (
            stack.enter_context((folder / name).open("w"))
            for name in ("corpus/corpus.jsonl", "groups.json", "pairs.json")
        )
        for file in (groups, pairs):
            file.write('{"corpus": {"path": "corpus"}, "data": [\n')
        for start in range(0, count, 1000):
            block = rng.choice(VOCABULARY, (1000, WORDS_IN_PASSAGE), p=weights / weights.sum())
            texts = [" ".join(words) for words in block]
            for at, words in enumerate(block):
                number = start + at
                corpus.write(f'{{"id": "p{number}", "text": "{texts[at]}"}}\n')
                if number % GROUP == 0:
                    row = {"question": " ".join(words[::4]), "pos_doc": [f"p{number}"]}
                    others = [f"p{number + step}" for step in range(1, GROUP)]
                    groups.write(",\n" * bool(number) + json.dumps(row | {"neg_doc": others}))
                if number % PASSAGES_FOR_A_PAIR == 0:
                    pairs.write(",\n" * bool(number) + json.dumps(row))
                if number % PASSAGES_IN_FILE == 0 and with_files:
                    sections = (f"# {text[:13]}\n\n{text}.\n" for text in texts[at : at + PASSAGES_IN_FILE])
                    (folder / f"docs/{number}.md").write_text("\n".join(sections))
        for file in (groups, pairs):
            file.write("]}\n")


def commands(folder: Path, model: Path) -> dict[str, list[str]]:
    def stage(name: str, root: str = "run", **settings: object) -> list[str]:
        settings |= {"artifact_root": folder / root, "base_model": model}
        return ["embed", name, *(f"{key}={value}" for key, value in settings.items())]

    training = {"max_steps": STEPS, "device": "cpu"}
    return {
        "normalize": [
            "data",
            "normalize",
            f"--data-dir-list={folder}/groups.json",
            f"--output-dir={folder}/bundle",
        ],
        "sdg": stage("sdg", corpus_dir=folder / "corpus/corpus.jsonl", num_cutouts=CUTOUTS),
        "sdg-folder": stage("sdg", "from-files", corpus_dir=folder / "docs", num_cutouts=CUTOUTS),
        "prep": stage("prep", train_data_path=folder / "pairs.json", keep_cutouts=True, device="cpu"),
        "finetune": stage("finetune", train_data_path=folder / "bundle", blends=[], **training),
        "eval": stage("eval", device="cpu"),
        "finetune-cutouts": stage("finetune", overwrite=True, keep_best=False, **training),
    }


def measure(words: list[str], folder: Path, name: str, profile: bool) -> dict[str, float]:
    """Peak memory is the resident set, so it includes the pages of mapped files."""
    steps = folder / "run/stage2_finetune/checkpoints/training.jsonl"
    steps.unlink(missing_ok=True)
    profiler = ["-m", "cProfile", "-o", str(folder / f"{name}.prof")] if profile else []
    threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    figures, start = {}, time.perf_counter()
    with (folder / f"{name}.log").open("w") as log:
        command = [sys.executable, *profiler, "-m", "embedsmith", *words]
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=os.environ | threads)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with suppress(FileNotFoundError):
                if not figures and steps.stat().st_size:
                    figures = {"first_step_cpu_s": sum(process.cpu_times()[:2])}
                    figures["first_step_wall_s"] = time.perf_counter() - start
            time.sleep(0.05)
    if ended[1]:
        sys.exit(f"{name} failed:\n{(folder / f'{name}.log').read_text()[-3000:]}")
    usage = ended[2]
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    totals = {
        "cpu_s": usage.ru_utime + usage.ru_stime,
        "wall_s": time.perf_counter() - start,
        "peak_gb": peak / 1e9,
    }
    return {key: round(value, 2) for key, value in (totals | figures).items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("passages", type=int, nargs="*", default=[10_000], help="multiples of 1000")
    parser.add_argument(
        "--stages", nargs="+", choices=STAGES, default=STAGES, help="each needs those before it"
    )
    parser.add_argument("--folder", type=Path, help="keep the data, logs and runs here")
    parser.add_argument("--profile", action="store_true", help="write STAGE.prof beside each log")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = arguments.folder or Path(scratch)
        if not (root / "model").exists():
            # A child starts with its parent's peak memory, so this process never imports torch.
            maker = get_context("spawn").Process(target=make_model, args=[root / "model"])
            maker.start()
            maker.join()
        for count in arguments.passages:
            if not (folder := root / str(count)).exists():
                make_data(folder, count, "sdg-folder" in arguments.stages)
            for name, words in commands(folder, root / "model").items():
                if name in arguments.stages:
                    figures = measure(words, folder, name, arguments.profile)
                    print(json.dumps({"passages": count, "stage": name, **figures}), flush=True)


if __name__ == "__main__":
    main()
