"""Time to a test score: NVIDIA's recipe, sentence-transformers' and ours, on a collection's training labels.

    python benchmarks/race.py DATA/covidqa OUT nvidia --epochs 1 --batch 16 --rate 6e-5
    python benchmarks/race.py DATA/covidqa OUT st --epochs 3 --batch 32 --rate 6e-5
    python benchmarks/race.py DATA/covidqa OUT embedsmith num_epochs=1

Each command adds a run to OUT and prints them all. A run is timed from reading the data to the saved model,
with whatever mining or clustering it needs and nothing cached. Imports and scoring are not timed.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
from omegaconf import OmegaConf

import race_peers
from embedsmith import Embedder
from embedsmith.evaluate.metrics import compare, per_query
from embedsmith.formats.beir import read_collection
from embedsmith.formats.training import read_training_set
from embedsmith.train import job  # noqa: F401  (imported before the clock starts, as the peers are)
from embedsmith.train.config import TrainConfig
from embedsmith.train.stage import train


class Clock:
    """Wall and CPU seconds."""

    def __init__(self) -> None:
        self.start = self.now()

    def now(self) -> np.ndarray:
        return np.array([time.perf_counter(), time.process_time()])

    def read(self) -> list[float]:
        return (self.now() - self.start).tolist()


def run_peer(options: argparse.Namespace, folder: Path) -> dict[str, object]:
    mined = {"seconds": [0.0, 0.0]}
    if options.who == "nvidia":
        # Mining does not depend on the learning rate, so runs share it, and each is charged for it.
        path = options.out / f"{options.collection.name}.mined.json"
        if not path.exists():
            model, data = race_peers.load(options.model), read_training_set(options.collection)
            clock = Clock()
            path.write_text(json.dumps({"rows": race_peers.mine(model, data), "seconds": clock.read()}))
        mined = json.loads(path.read_text())
    clock = Clock()
    model, settings = race_peers.load(options.model), (options.epochs, options.batch, options.rate)
    if options.who == "nvidia":
        race_peers.nvidia(model, mined["rows"], *settings)
    else:
        race_peers.sentence_transformers(
            model, read_training_set(options.collection), *settings, options.scale
        )
    model.save(str(folder), create_model_card=False)
    return {
        "settings": "epochs={:g} batch={} rate={:g}".format(*settings)
        + f" scale={options.scale:g}" * (options.who == "st"),
        "seconds": np.add(clock.read(), mined["seconds"]).tolist(),
        "mining_seconds": mined["seconds"],
        "folder": folder,
    }


def run_ours(options: argparse.Namespace, folder: Path) -> dict[str, object]:
    settings = OmegaConf.to_container(OmegaConf.from_dotlist(options.settings))
    clock = Clock()
    config = TrainConfig(
        base_model=options.model, train_data_path=str(options.collection), checkpoint_dir=folder, **settings
    )
    tokens = train(config)["tokens"]
    return {
        "settings": " ".join(options.settings),
        "seconds": clock.read(),
        "tokens": tokens,
        "folder": folder / "LATEST",
    }


def score(folder: Path, collection: Path) -> list[float]:
    """nDCG@10 of each test query."""
    model, test = Embedder.load(folder), read_collection(collection)
    keys = list(test.passages)
    scores = (
        model.encode_queries(list(test.queries.values()))
        @ model.encode_passages(list(test.passages.values())).T
    )
    run = {
        query: {keys[at]: float(row[at]) for at in np.argsort(-row)[:10]}
        for query, row in zip(test.queries, scores, strict=True)
    }
    return per_query(run, test.qrels, [10])["NDCG@10"].tolist()


def show(runs: list[dict]) -> None:
    """Beside each of the peers' runs, our quickest that scores as much, or else our best."""
    ours = sorted((run for run in runs if run["who"] == "embedsmith"), key=lambda run: run["seconds"][1])
    for run in sorted(runs, key=lambda run: (run["who"], run["seconds"][1])):
        ndcg, (wall, cpu) = np.mean(run["ndcg"]), run["seconds"]
        line = f"{run['who']:11}{run['settings']:48}{ndcg:6.3f}{wall:7.0f} s{cpu:7.0f} CPU s"
        if ours and run not in ours:
            best = max(ours, key=lambda each: np.mean(each["ndcg"]))
            rival = next((each for each in ours if np.mean(each["ndcg"]) >= ndcg), best)
            lead = compare(np.array(run["ndcg"]), np.array(rival["ndcg"]))
            line += f"  {cpu / rival['seconds'][1]:5.1f}x, our lead {lead.delta:+.3f}"
            line += f" ({lead.low:+.3f} to {lead.high:+.3f})"
        print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("collection", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("who", nargs="?", choices=["nvidia", "st", "embedsmith"])
    parser.add_argument("settings", nargs="*", help="for embedsmith: key=value")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--rate", type=float, default=6e-5)
    parser.add_argument("--scale", type=float, default=20, help="for st: multiplies the cosines")
    options = parser.parse_args()

    options.out.mkdir(parents=True, exist_ok=True)
    log = options.out / f"{options.collection.name}.jsonl"
    if options.who:
        with tempfile.TemporaryDirectory() as folder:
            run = (run_ours if options.who == "embedsmith" else run_peer)(options, Path(folder))
            run |= {"who": options.who, "ndcg": score(run.pop("folder"), options.collection)}
        with log.open("a") as file:
            print(json.dumps(run), file=file)
    show([json.loads(line) for line in log.read_text().splitlines()])


if __name__ == "__main__":
    main()
