"""The entry point: picks the command, sets up logging, and turns user errors into messages."""

import io
import logging
import os
import sys
from importlib import import_module

from embedsmith import distributed
from embedsmith.errors import UserError, did_you_mean, masked_urls
from embedsmith.progress import console
from embedsmith.version import __version__

USAGE = """\
embedsmith turns a folder of documents into an embedding model and a reranker that search them better.

  embedsmith run DOCS -o OUT [key=value ...]         documents in; tuned model, report and ONNX export out
  embedsmith search OUT "a question"                 base, tuned and hybrid hits, optionally reranked
  embedsmith embed STAGE [-c FILE] [key=value ...]   a stage: sdg prep finetune eval export deploy run info
  embedsmith rerank STAGE [-c FILE] [key=value ...]  the same stages for a reranker
  embedsmith train CONFIG.yaml [--section.key V ...] train from a NeMo AutoModel config
  embedsmith mine [--mining.key V ...]               mine hard negatives
  embedsmith data check|audit|convert|unroll ...     check, repair and convert training data
  embedsmith data normalize|render ...               write an Arrow bundle; render PDF pages as images

Add --help to a command for its settings. --version prints the version."""

_COMMANDS = {
    "run": "stages",
    "embed": "stages",
    "rerank": "stages",
    "train": "train",
    "mine": "mine",
    "data": "data",
    "search": "search",
}


def main(argv: list[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    if not words or words[0] in ("-h", "--help", "--version"):
        print(__version__ if words == ["--version"] else USAGE)
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text must print in any locale
        sys.stdout.reconfigure(errors="backslashreplace")
    _start_logging()
    try:
        if words[0] not in _COMMANDS:
            raise UserError(f"There is no command '{words[0]}'.{_meant(words[0])} See --help.")
        module = import_module(f"embedsmith.cli.{_COMMANDS[words[0]]}")
        return module.main(words if _COMMANDS[words[0]] == "stages" else words[1:])
    except BrokenPipeError:  # the reader, such as head, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted. Finished work is kept: run the same command to go on.", file=sys.stderr)
        return 130


def _meant(word: str) -> str:
    stage = "deploy" if word == "serve" else word
    if stage in ("sdg", "prep", "finetune", "eval", "export", "deploy", "info"):
        return f" Did you mean `embedsmith embed {stage}`?"
    return did_you_mean(word, _COMMANDS)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        line = ("warning: " if record.levelno >= logging.WARNING else "") + masked_urls(self.format(record))
        if sys.stderr.isatty():
            console().print(line, soft_wrap=True)  # above any progress bar
        else:
            print(line, file=sys.stderr, flush=True)


def _start_logging() -> None:
    logger = logging.getLogger("embedsmith")
    logger.setLevel(logging.INFO if distributed.rank() == 0 else logging.ERROR)
    if not any(isinstance(handler, _Handler) for handler in logger.handlers):
        logger.addHandler(_Handler())
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
