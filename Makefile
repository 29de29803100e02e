PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint gpu install

demo: install
	$(BIN)/python examples/python_topics.py output/demo-docs
	$(BIN)/embedsmith run output/demo-docs -o output/demo \
		base_model=sentence-transformers/all-MiniLM-L6-v2 num_cutouts=12000

test: install
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Checks and times the GPU paths offline, with the Python that the machine already has.
gpu: export PYTHONPATH := src
gpu:
	$(PYTHON) -m pytest -q tests/models/test_engine.py tests/train/test_devices.py tests/search/test_dense.py \
		tests/models/test_images.py tests/search/test_late.py
	$(PYTHON) benchmarks/engine.py --random minilm llama-1b
	$(PYTHON) benchmarks/mining.py search

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[dev]"
	touch $@
