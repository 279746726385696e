# PYTHON only installs uv, which then finds or downloads the interpreter that .python-version names.
PYTHON ?= python3
UV := .venv-uv/bin/uv
PYTHON_VERSION := $(shell cat .python-version)

# The matrix products are small, and BLAS threads only slow them down.
test test-all: export OPENBLAS_NUM_THREADS = 1
# The tests start Python often, so modules must be compiled only once.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint benchmark constraints

demo: .venv/.base
	.venv/bin/neophobe demo

test: .venv/.test
	.venv/bin/pytest --suite quick --numprocesses 2 --dist loadfile

test-all: .venv-all/.ready
	.venv-all/bin/pytest --suite extended
	bash .ci/ros.sh
	bash .ci/lowest.sh
	bash .ci/arm.sh

# Uses the large environment, so that mypy sees the types of PyTorch and Dask.
lint: .venv-all/.ready
	.venv-all/bin/ruff check .
	.venv-all/bin/ruff format --check .
	.venv-all/bin/mypy
	.venv-all/bin/lint-imports

benchmark: .venv-peers/.ready
	.venv-peers/bin/python benchmarks/peers.py $(DATA)
	.venv-peers/bin/python benchmarks/signals.py
	.venv-peers/bin/python benchmarks/reading.py

# Pins the latest release of every library.
constraints: | $(UV)
	$(UV) pip compile --quiet --upgrade --universal --no-header --no-annotate --python-version $(PYTHON_VERSION) \
		pyproject.toml --all-extras --group test-all --group lint --output-file constraints.txt

.venv/.base: PACKAGES = . --constraint constraints.txt
.venv/.test: PACKAGES = . --constraint constraints.txt --group test
.venv-all/.ready: PACKAGES = . --constraint constraints.txt --requirement pyproject.toml --all-extras \
	--group test-all --group lint
# Unconstrained, because the peers cap the versions of NumPy and PyTorch.
.venv-peers/.ready: PACKAGES = . --group peers

.venv/.base .venv/.test .venv-all/.ready .venv-peers/.ready: pyproject.toml constraints.txt .python-version | $(UV)
	$(UV) venv --quiet --clear --python $(PYTHON_VERSION) $(@D)
	$(UV) pip install --quiet --python $(@D) --editable $(PACKAGES)
	touch $@ $(@D)/.base

# Starts outside the checkout, where pyenv would refuse to run `python3` without the version in .python-version.
$(UV):
	cd / && $(PYTHON) -m venv "$(CURDIR)/.venv-uv"
	.venv-uv/bin/python -m pip install --quiet --constraint constraints.txt uv
