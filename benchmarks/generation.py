"""The sdg stage: its rate of calls, its prompt tokens for a question, and its speed of chunking.

    python benchmarks/generation.py rate DOCS      against a server that takes 200 ms, 32 calls in flight
    python benchmarks/generation.py tokens DOCS    counted with a real LLM's tokenizer
    python benchmarks/generation.py chunking DOCS  beside semantic-text-splitter

The server is the tests' scripted one, on loopback. Its judge keeps every question that passes our own checks.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

from embedsmith.documents.chunking import Chunker
from embedsmith.documents.folder import list_corpus
from embedsmith.documents.reading import read_documents
from embedsmith.generate.stage import SdgConfig, sdg
from embedsmith.models.source import resolve_model
from embedsmith.models.tokenizing import TextTokenizer
from embedsmith.settings import DEFAULT_EMBEDDER

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from scripted_llm import ScriptedLLM

DELAY, IN_FLIGHT = 0.2, 32
NVIDIA_QUESTIONS = 7
"""What their recipe asks for from each document, which it sends three times."""


def generate(args, url, **settings):
    """The summary and the records of a run. Near-duplicate removal by vectors makes no call, and is off."""
    with tempfile.TemporaryDirectory() as folder:
        settings |= {"corpus_dir": args.docs, "num_files": args.files, "output_dir": folder}
        summary = sdg(SdgConfig.of(settings | {"nvidia_api_base_url": url, "similarity_threshold": 1}))
        with Path(folder, "corpus.jsonl").open("rb") as file:
            return summary, [json.loads(line) for line in file]


def serve(pipe):
    with ScriptedLLM(delay=DELAY) as server:
        pipe.send(server.url)
        pipe.recv()
        pipe.send([call.at for call in server.calls])


def rate(args):
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.Process(target=serve, args=(theirs,), daemon=True)
    server.start()
    generate(args, ours.recv(), max_parallel_requests_for_gen=IN_FLIGHT)
    ours.send("done")
    arrivals = ours.recv()
    server.join()
    seconds = max(arrivals) + DELAY - min(arrivals)
    reached, ideal = len(arrivals) / seconds, IN_FLIGHT / DELAY
    print(
        f"{len(arrivals)} calls in {seconds:.1f} s: {reached:.0f}/s, {reached / ideal:.1%} of {ideal:.0f}/s"
    )


def tokens(args):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(resolve_model(args.tokenizer) / "tokenizer.json"))

    def count(text):
        return len(tokenizer.encode(text))

    for settings in ({}, {"questions_per_chunk": 2}, {"judge_alone": True}, {"num_pairs": NVIDIA_QUESTIONS}):
        with ScriptedLLM(count=count) as server:
            summary, records = generate(args, server.url, **settings)
        thrice = 3 * sum(count(record["text"]) for record in records)
        theirs = thrice / (NVIDIA_QUESTIONS * len(records))
        prompt = summary["tokens"]["prompt"]
        ours = prompt / summary["questions"]
        print(
            f"{settings or 'defaults'}: {summary['questions']} questions from {len(records)} documents, "
            f"{ours:.0f} prompt tokens each. Each document thrice for {NVIDIA_QUESTIONS}, instructions not "
            f"counted: {theirs:.0f} each. Ratio {ours / theirs:.2f} a question, {prompt / thrice:.2f} in all."
        )


def chunking(args):
    from semantic_text_splitter import TextSplitter

    backend = TextTokenizer.load(DEFAULT_EMBEDDER).backend
    start = time.perf_counter()
    documents, _ = read_documents(list_corpus(args.docs, limit=args.files))
    megabytes = sum(len(document.text.encode()) for document in documents) / 1e6
    print(
        f"read {len(documents)} documents, {megabytes:.1f} MB of text, in {time.perf_counter() - start:.1f} s"
    )
    chunker, peer = Chunker(backend, 254), TextSplitter.from_huggingface_tokenizer(backend, 254)
    for name, split in (
        ("embedsmith", chunker.split),
        ("semantic-text-splitter", lambda each: peer.chunks(each.text)),
    ):
        start = time.perf_counter()
        chunks = sum(len(split(document)) for document in documents)
        print(f"{name}: {chunks} chunks, {megabytes / (time.perf_counter() - start):.2f} MB/s")


if __name__ == "__main__":
    measures = {"rate": rate, "tokens": tokens, "chunking": chunking}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("docs")
    parser.add_argument("--files", type=int, help="read only the first files")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    measures[arguments.measure](arguments)
