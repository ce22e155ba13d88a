PYTHON ?= python3
VENV ?= .venv
DATA ?= data
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-medium test-slow test-gpu test-notebooks test-arviz1 test-newest test-oldest notebooks docs lint benchmarks

demo: $(VENV)/installed
	$(BIN)/python -m pyro_msgp

# Two workers with a thread each: the tests' models are too small to use more.
test: $(VENV)/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal

test-medium: $(VENV)/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m "medium and not slow" -n 2 --dist worksteal

test-slow: $(VENV)/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m slow -n 2 --dist worksteal

# The same tests run on a stand-in without a card, so this refuses to start without one.
test-gpu: $(VENV)/installed-dev
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch sees no GPU.')"
	$(BIN)/python -m pytest -m "not notebook" -k "not stand-in and not meta and not host_reads and not benchmark" -n 4 \
		tests/core/test_devices.py tests/estimators/test_regressor.py::test_on_a_gpu

# Runs each tutorial in a Jupyter kernel, with a few draws.
test-notebooks: $(VENV)/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m notebook -n 2 --dist worksteal tests/test_notebooks.py

# ArviZ 1.x needs Python 3.12 or later. The converter needs no torch, so this environment has none.
PYTHON_312 ?= python3.12
test-arviz1:
	$(PYTHON_312) -m venv $(VENV)-arviz1
	$(VENV)-arviz1/bin/python -m pip install --quiet "arviz[matplotlib,h5netcdf]>=1,<2" pytest
	$(VENV)-arviz1/bin/python -m pytest --noconftest tests/runtime/test_converter.py

# The wheel, outside the checkout and without constraints.txt, at each end of the declared ranges. Each downloads
# several GB, so CI runs neither.
test-newest: $(VENV)/installed
	$(INSTALL) uv
	UV=$(abspath $(BIN))/uv .ci/from-wheel highest $(PYTHON_312)

test-oldest: $(VENV)/installed
	$(INSTALL) uv
	UV=$(abspath $(BIN))/uv .ci/from-wheel lowest-direct $(PYTHON)

# Runs the tutorials in full, and stores their output.
notebooks: $(VENV)/installed-dev
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/jupyter execute --inplace docs/tutorials/*.ipynb
	$(BIN)/python docs/features.py

# A warning, such as for a broken link, fails the build.
docs: $(VENV)/installed-dev
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs
	@echo "Open build/docs/index.html"

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmarks: $(VENV)/installed
	$(INSTALL) --editable ".[benchmarks]"
	for part in league likelihoods forecasts scales jumps structure accuracy paper speed posterior sampling variational many_rows own_kernels \
			peaks pairs machines optimization; do \
		$(BIN)/python benchmarks/$$part.py --data $(DATA) $(if $(GPFLOW),--gpflow $(GPFLOW)) || exit; \
	done

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(INSTALL) --editable ".[dev]"
	touch $@
