PYTHON ?= python3
BIN := .venv/bin
PARTS := simulator executor api web cli

.PHONY: install peers demo test test-gpu lint types check-install clean

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# Other frameworks, whose code judges the exports. Megatron's wheel asks for Python 3.12, and the
# parts that the tests use run on 3.11 too.
peers: .venv/peers/installed

.venv/peers/installed: tests/peers.txt | install
	rm -rf .venv/peers
	$(BIN)/pip install --quiet --no-deps --only-binary :all: --python-version 3.12 \
	  --ignore-requires-python --target .venv/peers --requirement tests/peers.txt
	touch $@

demo: install
	$(BIN)/python examples/demo.py out/demo

# The tests start Pipeloom many times, so it is compiled once beforehand.
test: install peers
	$(BIN)/python -m compileall -q $(PARTS)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# GPU_PYTHON names an environment of your own, with Pipeloom and a CUDA build of torch in it.
test-gpu: $(if $(GPU_PYTHON),,install)
	$(or $(GPU_PYTHON),$(BIN)/python) -m pytest -p tests.require_gpu -m gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy and editors need the folders under their import names.
types: install
	mkdir -p .types/pipeloom
	for part in $(PARTS); do ln -sfn ../../$$part .types/pipeloom/$$part; done
	cd .types && ../$(BIN)/mypy --strict --config-file ../pyproject.toml -p pipeloom

check-install:
	PYTHON=$(PYTHON) .ci/check-install

clean:
	rm -rf .venv .types build dist out *.egg-info
