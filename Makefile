# Needs only Python. If uv is not on the PATH, it is fetched into .uv, a venv of its own.
PYTHON ?= python3
UV := $(or $(shell command -v uv 2>/dev/null),.uv/bin/uv)
CONDA ?= micromamba
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-slow test-lowest lint reference install tools

demo: install
	$(BIN)/pmf-dask demo

test: install
	$(PYTEST) -m "not slow"

test-slow: install tools
	UV=$(abspath $(UV)) $(PYTEST) -m slow

# Two nights of the flow, with the lowest version of each dependency that pyproject.toml admits.
test-lowest: install
	$(UV) venv --quiet --clear --python $(BIN)/python .lowest
	$(UV) pip install --quiet --python .lowest --no-compile-bytecode --only-binary :all: \
		--resolution lowest-direct --all-extras --requirements pyproject.toml
	$(UV) pip install --quiet --python .lowest --no-compile-bytecode --no-deps .
	.lowest/bin/python -I tests/two_nights.py

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: install
	$(BIN)/python docs/make_reference.py

install: $(UV)
	UV_PROJECT_ENVIRONMENT=.venv $(UV) sync --locked --quiet
	$(BIN)/python -m compileall -q pmf_dask flows

# The S3 and SQL servers that the slow tests start, and the checker of the Compose file.
tools: .tools/bin/initdb

.tools/bin/initdb:
	@command -v $(CONDA) >/dev/null || { echo "Install micromamba, or set CONDA=conda."; exit 1; }
	rm -rf .tools
	$(CONDA) create --quiet --yes --prefix $(abspath .tools) --override-channels \
		--channel conda-forge seaweedfs=4.18 docker-compose postgresql

.uv/bin/uv:
	$(PYTHON) -m venv .uv
	.uv/bin/python -m pip install --quiet uv
