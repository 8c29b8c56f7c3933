PYTHON ?= python$(shell cat .python-version)
WORKERS ?= 1
BIN := .venv/bin

.PHONY: demo up down cluster servers test test-fast lint bench pins

$(BIN)/kinspace: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(BIN)/kinspace
	$(BIN)/kinspace demo

up:
	$(PYTHON) deploy/cluster.py up --workers $(WORKERS)

down:
	$(PYTHON) deploy/cluster.py down

cluster: $(BIN)/kinspace
	exec $(BIN)/python deploy/cluster.py native --workers $(WORKERS)

servers:
	$(PYTHON) deploy/programs.py

# All processes run at the lowest priority, so the embedded tests cannot starve the cluster's workers.
test: servers $(BIN)/kinspace
	command -v chromium >/dev/null || $(BIN)/playwright install --with-deps chromium
	nice -n 19 $(BIN)/pytest --numprocesses 2 --dist loadgroup $(ARGS)

test-fast: $(BIN)/kinspace
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not servers and not slow" $(ARGS)

node_modules/.package-lock.json: package.json package-lock.json
	npm ci
	touch $@

lint: $(BIN)/kinspace node_modules/.package-lock.json
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
	npm run --silent lint

# The peers bring PyTorch, so they get an environment of their own. cblearn asks for NumPy 1, but works with 2.
.venv-bench/bin/kinspace: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet --requirement benchmarks/requirements.txt --editable .
	.venv-bench/bin/python -m pip install --quiet --no-deps cblearn==0.4.0
	touch $@

BENCHMARKS ?= startup rocks ingest training anchors interfaces catalogue million cluster answers embedding \
	thesis best classic tags explain asking page photos domains
bench: servers .venv-bench/bin/kinspace
	$(if $(DATA),,$(error Name the data directory, as in `make bench DATA=directory`. docs/figures.md describes it))
	set -e; for name in $(BENCHMARKS); do .venv-bench/bin/python benchmarks/$$name.py "$(DATA)"; done

pins: $(BIN)/kinspace
	$(BIN)/python -m pip freeze --exclude-editable > constraints.txt
