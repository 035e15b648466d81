# Each target sets up what it needs in $(VENV), the first time.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
CUDA_VENV ?= .venv-cuda
NODE_MODULES := node_modules/.package-lock.json

# The emulator's tests use these. They depend on torch, which the `test` extra must not bring.
TORCH_LIBRARIES := accelerate bitsandbytes peft

# On Linux, plain `torch` is a CUDA build of several GB. Without a card, the CPU build is enough.
CPU_TORCH ?= $(shell [ "$$(uname)" = Linux ] && ! command -v nvidia-smi >/dev/null && echo yes)

# The tests start hundreds of Pythons, and each would compile every module that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run emulate install install-cuda test test-online test-cuda lint matrix oldest newest bench stress soak

run: $(VENV)/.app
	$(BIN)/python app.py

emulate: $(VENV)/.app
	$(BIN)/gpu-dash emulate app.py

install: $(VENV)/.dev

install-cuda: $(CUDA_VENV)/.dev

# Many tests wait, so there are more workers than a small machine has cores.
test: $(VENV)/.dev $(if $(shell command -v npm),$(NODE_MODULES))
	$(BIN)/python -m pytest --numprocesses 4 --dist worksteal $(ARGS)

# The tests that install packages or download models.
test-online: $(VENV)/.dev
	$(BIN)/python -m pytest -p no:cacheprovider --numprocesses 2 --dist worksteal -m online $(ARGS)

# The GPU tests, with a CUDA build of torch on a stand-in for the CUDA runtime. They need no card.
STAND_IN := $(CUDA_VENV)/bin/python tests/support/cuda/launch.py
CUDA_PYTEST := -m pytest -q -p no:cacheprovider
CUDA_RUNS := test-cuda-zerogpu test-cuda-one-card test-cuda-two-cards test-cuda-mig

.PHONY: $(CUDA_RUNS)

# Two run at a time, unless the outer make has --jobs of its own.
test-cuda: $(CUDA_VENV)/.dev
	$(MAKE) $(if $(findstring jobserver,$(MAKEFLAGS)),,--jobs 2) --keep-going --output-sync --no-print-directory $(CUDA_RUNS)

# With QUICK=yes, it leaves out the tests that start the most workers and never touch the card.
CARDLESS := tests/test_shapes.py tests/test_stress.py

test-cuda-zerogpu: $(CUDA_VENV)/.dev $(CARDLESS)
	$(STAND_IN) -- $(CUDA_PYTEST) tests/test_on_emulator.py --emulate-on cuda -rfP \
		--numprocesses 2 --dist worksteal -m 'not browser' $(if $(QUICK),$(addprefix --ignore=,$(CARDLESS)))

test-cuda-one-card: $(CUDA_VENV)/.dev
	$(STAND_IN) -- $(CUDA_PYTEST) -m gpu $(ARGS)

test-cuda-two-cards: $(CUDA_VENV)/.dev
	$(STAND_IN) --cards 2 -- $(CUDA_PYTEST) -m gpu $(ARGS)

test-cuda-mig: $(CUDA_VENV)/.dev
	$(STAND_IN) --mig -- $(CUDA_PYTEST) -m gpu $(ARGS)

lint: $(VENV)/.dev $(NODE_MODULES)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	node_modules/.bin/biome check --error-on-warnings

# With QUICK=yes, only the tests that depend most on the version of Python, or of Gradio.
# They are paths, so that pytest fails when one has been renamed.
BY_PYTHON := $(addprefix tests/, test_on_emulator.py compat/test_private_names.py \
	limits/test_interrupts.py limits/test_limits.py limits/test_subprocesses.py limits/test_watchdog.py \
	insights/deploys/test_fingerprint.py profiling runners/test_async.py runners/test_reservation_deadline.py runners/workers/test_workers.py \
	test_stress.py::test_calls_that_end_at_their_deadline_lose_no_record_slot_or_lock)
BY_GRADIO := $(addprefix tests/, test_shapes.py dashboard/test_auth.py dashboard/test_serving.py runtime/test_stop.py \
	runtime/test_queue_watch.py cli/status/test_spaces.py)

matrix: oldest newest

# Gradio 5 has no gr.Server, which one test needs.
oldest: $(VENV)/.dev
	UV=$(BIN)/uv .ci/matrix $(VENV) 3.10 'gradio[mcp,oauth]==5.49.* spaces==0.50.*' \
		--deselect tests/dashboard/test_serving.py::test_routes_work_on_a_server_that_has_a_route_for_every_path \
		$(if $(QUICK),$(BY_PYTHON) $(BY_GRADIO))

newest: $(VENV)/.dev
	UV=$(BIN)/uv .ci/matrix $(VENV) 3.12 'gradio[mcp,oauth]>=6,<7' $(if $(QUICK),$(BY_PYTHON))

EMULATED := $(BIN)/gpu-dash emulate --cold-start=0 --quota=1000000

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.speed
	$(EMULATED) -m benchmarks.speed
	$(BIN)/python -m benchmarks.tokens
	$(BIN)/python -m benchmarks.profiler
	$(BIN)/python -m benchmarks.quota
	$(BIN)/python -m benchmarks.deploys
	$(BIN)/python -m benchmarks.doctor
	$(BIN)/python -m benchmarks.dashboard
	$(EMULATED) -m benchmarks.dashboard

stress: $(VENV)/.dev
	$(BIN)/python -m benchmarks.stress
	$(BIN)/python -m benchmarks.interrupts
	$(BIN)/python -m benchmarks.migration
	$(EMULATED) -m benchmarks.stress

soak: $(VENV)/.dev
	$(BIN)/python -m benchmarks.soak
	$(BIN)/python -m benchmarks.soak --plain

# Biome, which lints the dashboard's scripts and styles, and axe-core, which its tests use.
$(NODE_MODULES): package.json package-lock.json
	npm ci --silent --no-audit --no-fund

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(PIP) --upgrade pip
ifeq ($(CPU_TORCH),yes)
	$(PIP) 'torch==2.13.0+cpu' 2>/dev/null \
		|| $(PIP) --retries 1 --index-url https://download.pytorch.org/whl/cpu torch \
		|| echo "No CPU build of torch could be had, so the default build will be installed."
endif
	touch $@

$(VENV)/.app: $(VENV)/.torch pyproject.toml requirements.txt
	$(PIP) --requirement requirements.txt --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.app
	$(PIP) --editable '.[test,lint,bench]' uv $(TORCH_LIBRARIES)
	touch $@

# The stand-in is compiled against CUDA 13's headers. torch's wheels bring them all but the crt folder.
$(CUDA_VENV)/.dev: pyproject.toml
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile \
		'torch==2.14.1' 'nvidia-cuda-crt==13.0.*' transformers $(TORCH_LIBRARIES) --editable '.[test]'
	touch $@
