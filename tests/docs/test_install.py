"""A plain install has all that the source imports, and a missing extra stops only its own feature."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest

from embedsmith.cli.main import main
from manual import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = {name: each for name, each in PROJECT["optional-dependencies"].items() if name != "dev"}
BROUGHT_ALONG = {"starlette"}  # by fastapi, which chooses its version


def names(requirements):
    return {re.match(r"[\w-]+", each)[0].lower().replace("_", "-") for each in requirements}


def test_every_import_is_declared_and_no_extra_is_imported_with_a_module():
    plain = names(PROJECT["dependencies"]) | BROUGHT_ALONG
    optional = names(each for requirements in EXTRAS.values() for each in requirements)
    homes = packages_distributions()
    for file in ROOT.glob("src/**/*.py"):
        tree = ast.parse(file.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = (getattr(node, "module", None) or node.names[0].name).partition(".")[0]
                if module not in {*sys.stdlib_module_names, "embedsmith"}:
                    allowed = plain if node in tree.body else plain | optional
                    assert names(homes.get(module, [module])) & allowed, f"{file} imports {module}"


@pytest.mark.parametrize(
    ("package", "words"),
    [
        ("submitit", ["embed", "finetune", "--batch", "cluster"]),
        ("tensorrt", ["embed", "export", "model_path=MODEL", "export_to_trt=true"]),
        ("tiktoken", ["embed", "deploy", "model_dir=MODEL", "host_port=0", "openai_tokenizer=cl100k_base"]),
    ],
)
def test_a_missing_extra_is_named(tiny_embedder, tmp_path, monkeypatch, capsys, package, words):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.setattr("shutil.which", lambda program: program)
    monkeypatch.setenv("NEMOTRON_ENV_FILE", str(ROOT / "examples" / "env.toml"))
    monkeypatch.chdir(tmp_path)
    assert main([word.replace("MODEL", str(tiny_embedder)) for word in words]) == 2
    assert package in capsys.readouterr().err.splitlines()[-1]
