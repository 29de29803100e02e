"""The served model beside its peers on a CPU, in one process each, and what int8 costs in nDCG@10.

    python benchmarks/serving.py prepare WORK --model NAME --data BEIR --peers PYTHON
    python benchmarks/serving.py speed WORK --peers PYTHON --fastembed PYTHON
    python benchmarks/serving.py quality WORK --data BEIR

--peers is a Python with sentence-transformers[onnx,openvino], and --fastembed one with fastembed.
"""

import argparse
import asyncio
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np

from embedsmith.export.stage import ExportConfig, export
from embedsmith.formats.beir import read_collection
from embedsmith.serve.backends import load_backend, locate
from embedsmith.serve.service import Service
from embedsmith.serve.stage import DeployConfig
from serving_peers import measure

PEERS = Path(__file__).with_name("serving_peers.py")


class InProcess:
    """What the server does for a request, without HTTP."""

    def __init__(self, work, **settings):
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        config = DeployConfig(model_dir=str(work), max_inputs=10**6, **settings)
        self.service, self.loop = (
            Service(load_backend(config, locate(config)), config),
            asyncio.new_event_loop(),
        )

    def __call__(self, items, role="passage"):
        """Texts, or pairs that share a query."""
        if self.service.spec.kind == "embedder":
            return self.loop.run_until_complete(self.service.embed(items, role, None))[0]
        return self.loop.run_until_complete(
            self.service.score(items[0][0], [text for _, text in items], None)
        )[0]


def prepare(arguments):
    from embedsmith.models.embedder import Embedder
    from embedsmith.models.folder import folder_kind
    from embedsmith.models.reranker import Reranker
    from embedsmith.models.source import resolve_model

    work, kind = arguments.work, folder_kind(resolve_model(arguments.model))
    model = (Embedder if kind == "embedder" else Reranker).load(arguments.model, "cpu")
    model.save(work / "model")
    export(ExportConfig(artifact_root=work, eval_data_path=arguments.data))
    collection, rng = read_collection(arguments.data), random.Random(0)

    def cut(text):
        """Some peers read past the model's length, so no text is longer."""
        offsets = model.tokenizer.backend.encode(text, add_special_tokens=False).offsets
        return text[: offsets[250][0]] if len(offsets) > 250 else text

    passages = [cut(text) for text in rng.sample(sorted(filter(None, collection.passages.values())), 512)]
    queries = rng.sample(sorted(collection.queries.values()), 100)
    bulk, single = passages[: arguments.texts], queries[:31]
    if kind == "reranker":
        bulk, single = [[queries[0], text] for text in bulk], list(zip(queries[:11], passages, strict=False))
    load = {"kind": kind, "model": str((work / "model").resolve()), "bulk": bulk, "single": single}
    (work / "workload.json").write_text(json.dumps(load | {"passages": passages, "queries": queries}))
    if arguments.peers:
        subprocess.run([arguments.peers, PEERS, "prepare", work], check=True)


def ours(arguments):
    load, run = json.loads((arguments.work / "workload.json").read_bytes()), InProcess(arguments.work)
    measure(f"embedsmith, {run.service.backend.name}", load, lambda items, _: run(items), [len(load["bulk"])])


def speed(arguments):
    commands = [
        [sys.executable, __file__, "ours"],
        [arguments.peers, PEERS, "sentence-transformers"],
        [arguments.fastembed, PEERS, "fastembed"],
    ]
    rows = [
        json.loads(line)
        for command in commands
        if command[0]
        for line in subprocess.check_output([*command, arguments.work], text=True).splitlines()
        if line.startswith('{"name"')
    ]
    our_rate, our_time = max(rows[0]["rates"].values()), rows[0]["single_ms"]
    print(f"{'':42}texts/s   ours is   one text   ours is   texts/s by batch size")
    for row in rows:
        rate, sizes = (
            max(row["rates"].values()),
            {size: round(each, 1) for size, each in row["rates"].items()},
        )
        print(
            f"{row['name']:42}{rate:7.1f}{our_rate / rate:9.2f}x{row['single_ms']:8.1f} ms"
            f"{row['single_ms'] / our_time:9.2f}x   {sizes}"
        )


def quality(arguments):
    """Over the whole corpus; a reranker orders BM25's first hits."""
    from embedsmith.evaluate.metrics import compare, per_query
    from embedsmith.evaluate.runs import bm25_run, dense_run

    collection, values = read_collection(arguments.data), []
    queries, passages = collection.queries, collection.passages
    for backend in ("torch", "auto"):
        run = InProcess(arguments.work, backend=backend, threads=arguments.threads)
        if run.service.spec.kind == "embedder":
            vectors = run([*queries.values()], "query"), run([*passages.values()])
            hits = dense_run([*queries], vectors[0], [*passages], vectors[1], 10)
        else:
            hits = {
                query: dict(
                    zip(keys, run([(queries[query], passages[key]) for key in keys]).tolist(), strict=True)
                )
                for query, keys in bm25_run(collection, arguments.depth).items()
                if keys
            }
        values.append(per_query(hits, collection.qrels, [10])["NDCG@10"])
        print(f"{run.service.backend.name}: nDCG@10 {np.mean(values[-1]):.4f}", flush=True)
    print("change {:+.4f} (95% interval {:+.4f} to {:+.4f})".format(*compare(*values)))


if __name__ == "__main__":
    actions = {action.__name__: action for action in (prepare, ours, speed, quality)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=actions)
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--data")
    parser.add_argument("--peers")
    parser.add_argument("--fastembed")
    parser.add_argument("--texts", type=int, default=96, help="in the bulk timing")
    parser.add_argument("--depth", type=int, default=10, help="candidates that a reranker orders")
    parser.add_argument("--threads", type=int)
    parsed = parser.parse_args()
    actions[parsed.action](parsed)
