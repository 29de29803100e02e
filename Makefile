PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint oldest gpu install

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

# The manual's commands, and tests that reach the other libraries, on the oldest versions that pyproject.toml allows.
OLDEST := build/oldest
oldest:
	$(PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/python -m pip install -q uv
	$(OLDEST)/bin/uv pip install -q --python $(OLDEST) --resolution lowest-direct -e .
	$(OLDEST)/bin/uv pip install -q --python $(OLDEST) pytest hypothesis
	$(OLDEST)/bin/pytest -q tests/docs tests/documents/test_reading.py tests/formats/test_tables.py \
		tests/prepare/test_negatives.py tests/models/test_engine.py tests/train/test_runs.py

# Checks and times the GPU paths offline, with the Python that the machine already has.
# PARTS picks some of the timings, as in PARTS="mining memory"; PARTS=--tiny needs no GPU.
gpu: export PYTHONPATH := src
gpu: export HF_HUB_OFFLINE := 1
gpu:
	$(PYTHON) -m pytest -q --tb=short --show-capture=no tests/models/test_engine.py tests/models/test_blocks.py \
		tests/models/test_images.py tests/train/test_devices.py tests/search/test_dense.py tests/search/test_late.py; \
	tests=$$?; $(PYTHON) benchmarks/gpu.py $(PARTS) && exit $$tests

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[dev]"
	touch $@
