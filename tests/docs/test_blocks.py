"""The manual's sh and python blocks, run in order for each page: offline, on tiny models, in this process."""

import csv
import json
import random
import re
import shlex
import shutil
import socket
import subprocess
import threading
import tomllib
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from string import Template

import httpx
import pytest
import uvicorn

import sample_files
import tiny
import tiny_images
from embedsmith.cli.main import main
from embedsmith.models import source
from manual import PAGES, ROOT, blocks
from scripted_llm import ScriptedLLM

README, TUTORIAL = ROOT / "README.md", ROOT / "docs" / "tutorial.md"
MEASURED = ("benchmarks.md",)  # its commands need real collections, and hours
NEEDS_MORE = re.compile(r"--nproc-per-node|--run |--batch |backend=(nim|vllm)|export_to_trt=true")
CLIENTS = re.compile(r"^(?:from|import) (openai|langchain_\w+|cohere)", re.MULTILINE)


@pytest.fixture(scope="module")
def hub(tiny_model, tmp_path_factory):
    """A function from the manual's model names to tiny models."""
    images = tmp_path_factory.mktemp("images")

    def download(name):
        if name == "IMAGE_TEXT_MODEL":
            return images if any(images.iterdir()) else tiny_images.make_model(images)
        if name.startswith("cross-encoder/"):
            return tiny_model("bert", classifier=True)
        return tiny_model("bert", hidden_size=32 if "MiniLM" in name else 132, max_position_embeddings=256)

    return download


def write_inputs(folder):
    """Every file that the manual takes for granted."""
    rng, rows = random.Random(0), tiny.labelled_rows(40)
    (folder / "DOCS").mkdir()
    for topic in tiny.TOPICS:
        outline = [(f"{topic} {n}", " ".join(tiny.sentence(rng, topic) for _ in range(5))) for n in range(2)]
        (folder / "DOCS" / f"{topic}.pdf").write_bytes(sample_files.pdf(outline))
    for name in ("manuals", "handbook"):
        shutil.copytree(folder / "DOCS", folder / name)
    for name, split in (("BEIR_FOLDER", "test"), ("beir", "train")):
        tiny.write_beir(folder / name, tiny.labelled_rows(12, seed=1), split)
    tiny.write_jsonl(folder / "pairs.jsonl", rows)
    with (folder / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [("question", "passage"), *((row["query"], *row["pos_doc"]) for row in rows)]
        )
    assert main(["data", "convert", str(folder / "pairs.jsonl"), str(folder / "train.json")]) == 0
    (folder / "searches.txt").write_text("\n".join(tiny.texts(5)))
    pages = []
    for number, words in enumerate(tiny_images.word_lists(24)):
        (folder / f"page{number or ''}.png").write_bytes(tiny_images.page(words).read())
        pages.append({"query": " ".join(words), "pos_doc": {"image": f"page{number or ''}.png"}})
    tiny.write_jsonl(folder / "pages.jsonl", pages)
    shutil.copy(ROOT / "examples" / "bi_encoder.yaml", folder / "config.yaml")
    shutil.copy(ROOT / "examples" / "env.toml", folder)


class Reader:
    """Does what a page says, in the current folder. The addresses in it lead to the servers started here."""

    def __init__(self, page, stack):
        self.page, self.stack = page, stack
        self.variables, self.addresses = {}, {}

    def follow(self):
        for language, line, text in blocks(self.page, "sh", "python", "csv"):
            if language == "csv":  # the sample heads a longer file
                rest = Path("pairs.csv").read_text().partition("\n")[2]
                Path("pairs.csv").write_text(text + rest)
            elif language == "sh":
                for command in text.replace("\\\n", " ").splitlines():
                    self.shell(shlex.split(Template(command).safe_substitute(self.variables), comments=True))
            elif all(map(find_spec, CLIENTS.findall(text))):  # `make oldest` has no client
                exec(compile("\n" * line + self.addressed(text), str(self.page), "exec"), {})

    def addressed(self, text):
        if "localhost:11434" in text and "11434" not in self.addresses:
            self.addresses["11434"] = self.stack.enter_context(ScriptedLLM()).url.removesuffix("/v1")
        return re.sub(r"http://localhost:(\d+)", lambda match: self.addresses[match[1]], text)

    def shell(self, words):
        prefixed = False
        while words and re.match(r"[A-Z_]+=", words[0]):
            name, _, value = words.pop(0).partition("=")
            self.variables[name], prefixed = value, True
        if not words:
            return
        program, *rest = words
        if program == "torchrun":
            from torch.distributed.run import get_args_parser

            launched = get_args_parser().parse_args(rest)
            assert launched.module and launched.training_script == "embedsmith"
            self.embedsmith(launched.training_script_args, dry=True)
        elif program == "embedsmith":  # the one with a variable before it listens beyond this machine
            self.embedsmith(rest, prefixed or self.page.name in MEASURED or NEEDS_MORE.search(" ".join(rest)))
        elif program == "curl":
            url, *flags = map(self.addressed, rest)
            options = dict(zip(flags[::2], flags[1::2], strict=True))
            headers = [options.pop("-H").split(": ")]
            answer = httpx.post(
                url, content=options.pop("-d"), headers=headers, timeout=None, trust_env=False
            )
            assert answer.status_code == 200 and not options
        else:
            check_other(program, rest)

    def embedsmith(self, words, dry):
        if dry:
            words = [*words, "--dry-run"]
        elif words[1] == "deploy":
            return self.serve(words)
        elif words[0] == "run" and self.page != TUTORIAL and Path("OUT").exists():
            words = [*words, "--to", "eval"]  # an export takes longer than all else
        if any("localhost:11434" in word for word in words):
            words = [
                *words,
                "similarity_threshold=1",
            ]  # to a model with random weights all questions look alike
        assert main([self.addressed(word) for word in words]) == 0, words

    def serve(self, words):
        started, servers, run = threading.Event(), [], uvicorn.Server.run
        port = dict(word.split("=") for word in words[2:]).get("host_port", "8000")

        def noting(server, sockets):
            self.addresses[port] = f"http://127.0.0.1:{sockets[0].getsockname()[1]}"
            servers.append(server)
            started.set()  # the socket listens already
            run(server, sockets)

        def deploy():
            try:
                main([*words, "host_port=0"])
            finally:
                started.set()

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(uvicorn.Server, "run", noting)
            thread = threading.Thread(target=deploy, daemon=True)
            thread.start()
            started.wait()
        assert servers, words
        self.stack.callback(thread.join)
        self.stack.callback(setattr, servers[0], "should_exit", True)


def check_other(program, words):
    """Commands that install, build or measure are checked against the repository, and not run."""
    if program == "make":
        assert subprocess.run(["make", "-n", *words], cwd=ROOT, capture_output=True).returncode == 0
    elif program == "pip":
        extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
        assert words[0] == "install" and "embedsmith" not in " ".join(words)
        assert set(re.findall(r"\.\[(\w+)\]", " ".join(words))) <= extras.keys()
    elif program == "python" and words[0].endswith(".py"):
        script = (ROOT / words[0]).read_text(encoding="utf-8")
        flags = [word.partition("=")[0] for word in words if word.startswith("--")]
        assert [flag for flag in flags if flag.lstrip("-") not in script] == [], words
    elif program == "pytest":
        assert all((ROOT / word).exists() for word in words if word.startswith("tests"))
    else:
        assert (program, words[0]) in {
            ("python3", "-m"),
            ("source", ".venv/bin/activate"),
            ("docker", "build"),
        }


def follow(page, folder, hub):
    connect = socket.socket.connect

    def only_here(client, address):
        assert isinstance(address, str) or address[0] == "127.0.0.1", f"{page.name} reaches for {address}"
        connect(client, address)

    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.chdir(folder)
        patch.setattr(source, "_download", hub)
        patch.setattr(socket.socket, "connect", only_here)
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setenv("TOKENIZERS_PARALLELISM", "false")  # or the server would set it for later tests
        for name in ("EMBEDSMITH_API_KEY", "NVIDIA_API_KEY", "NVIDIA_API_BASE_URL", "NEMOTRON_ENV_FILE"):
            patch.delenv(name, raising=False)
        Reader(page, stack).follow()


@pytest.fixture(scope="module")
def after_readme(tmp_path_factory, hub):
    write_inputs(folder := tmp_path_factory.mktemp("readme"))
    follow(README, folder, hub)
    return folder


def test_the_readme_leaves_what_it_promises(after_readme):
    for name in ("model/modules.json", "onnx/model.onnx", "report.html"):
        assert (after_readme / "OUT" / name).is_file()


def test_the_tutorial_starts_from_pdfs_alone(tmp_path, hub):
    write_inputs(tmp_path)
    follow(TUTORIAL, tmp_path, hub)
    assert "retriever" in json.loads((tmp_path / "RERANKER" / "eval_results.json").read_text())


OTHERS = [page for page in PAGES if page not in (README, TUTORIAL) and blocks(page, "sh", "python")]


@pytest.mark.parametrize("page", OTHERS, ids=lambda page: page.name)
def test_each_other_page_goes_on_from_the_readme(page, after_readme, tmp_path, hub):
    folder = shutil.copytree(after_readme, tmp_path / "work", symlinks=True)
    if page.name == "evaluation.md":
        shutil.copytree(hub("cross-encoder/"), folder / "RERANKER")
    follow(page, folder, hub)
