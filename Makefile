PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check
LAUNCH := OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node

# The tests run in one process for each core, and start many more, which share compiled bytecode.
test: export OMP_NUM_THREADS := 1
test-%: export OMP_NUM_THREADS := 1
unexport PYTHONDONTWRITEBYTECODE

IN_PARALLEL := --numprocesses 2 --dist loadfile
MEGATRON := 0.21.0
MEGATRON_TESTS := megatron_lm and not exhaustive
# The Tritons of torch 2.4 and later, but for the one in requirements-dev.txt.
TRITONS := 3.0.0 3.1.0 3.2.0 3.3.1 3.4.0 3.5.1 3.6.0 3.7.1 3.8.0
STACKS := .venv/stacks
TRANSFORMERS_4 := .venv/transformers-4
NEWEST := .venv/newest
BUCKETS := .venv/buckets
CORPUS := .venv/corpus
LOGGERS := .venv/loggers
BRIDGE := .venv/bridge
TRAINERS := .venv/trainers
TITAN := .venv/titan
TRAINER_TESTS := $(addprefix tests/conformance/test_,olmo_core.py trl.py)
# The trainers' slowest cases are left to `make test-all`.
TRAINER_CASES := -k "not longer and not HSDP and not Interleaved and not DeepSeek"
FRAMEWORK_TESTS := $(addprefix tests/test_,torch_stacks.py compiled_graphs.py megatron.py \
	megatron_graphs.py megatron_attention.py trainers.py transformers.py compiled_attention.py \
	eager_attention.py compiled_steps.py compiled_regions.py gpu_benchmark.py)
SLOW_TESTS := $(FRAMEWORK_TESTS) tests/test_triton.py tests/test_triton_releases.py
GPU_TESTS := $(addprefix tests/test_,cuda.py streams.py cuda_graphs.py compiled_graphs.py \
	expert_load.py unmeasured_steps.py) tests/test_compiled_attention.py::test_attention_in_a_cuda_graph_is_measured_only_when_it_is_due
# All but the tests of other frameworks, the browser and the GPU kernel.
CORE_TESTS := $(filter-out $(addprefix tests/test_,megatron%.py trainers.py transformers.py eager_attention.py triton%.py triton.py cuda.py),$(wildcard tests/test_*.py))

.PHONY: demo test test-frameworks test-tab test-triton test-conformance test-megatron-lm test-newest
.PHONY: test-all test-buckets test-loggers test-diagnosis test-megatron-bridge test-olmo-and-trl
.PHONY: test-torchtitan test-docs test-release lint dist bench gpu score corpus

demo: .venv/demo.installed
	$(LAUNCH) 2 examples/tensor_parallel.py --logdir runs/demo
	@echo
	@echo "Now run:    $(BIN)/tensorboard --logdir runs"
	@echo "and open:   http://localhost:6006/#shardscope"

test: .venv/dev.installed
	$(BIN)/pytest -q $(IN_PARALLEL) $(addprefix --ignore ,$(SLOW_TESTS))

test-frameworks: .venv/dev.installed
	$(BIN)/pytest -q $(IN_PARALLEL) $(FRAMEWORK_TESTS)

test-docs: .venv/dev.installed
	$(BIN)/pytest -q --numprocesses 2 tests/docs/test_*.py

test-release: .venv/dev.installed
	$(BIN)/pytest -q tests/release/test_*.py

dist: .venv/dev.installed
	rm -rf dist shardscope.egg-info/SOURCES.txt
	$(BIN)/python -m build

test-tab: .venv/dev.installed
	$(BIN)/pytest -q $(IN_PARALLEL) tests/tab/test_*.py

test-triton: $(TRITONS:%=.venv/triton-%/installed)
	$(BIN)/pytest -q --numprocesses 2 tests/test_triton.py tests/test_triton_releases.py
	for release in $(^D); do \
		PYTHONPATH=$$release $(BIN)/pytest -q --numprocesses 2 tests/test_triton_releases.py || exit; \
	done

# glibc would return each large tensor to the system, and faulting it in again takes a sixth of the time.
test-diagnosis: .venv/dev.installed
	MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=2147483647 \
		$(BIN)/pytest -q --numprocesses 2 --dist worksteal tests/diagnosis/test_*.py

test-buckets: $(BUCKETS)/installed
	$(BUCKETS)/bin/python -m pytest -q --numprocesses 2 tests/buckets/test_*.py

test-loggers: $(LOGGERS)/installed
	$(LOGGERS)/bin/python -m pytest -q --numprocesses 2 tests/loggers/test_*.py

test-conformance: $(STACKS)/installed $(TRANSFORMERS_4)/installed
	PYTHONPATH=$(abspath $(STACKS)) $(BIN)/pytest -q $(IN_PARALLEL) \
		$(filter-out %_4.py $(TRAINER_TESTS),$(wildcard tests/conformance/test_*.py))
	PYTHONPATH=$(abspath $(TRANSFORMERS_4)) $(BIN)/pytest -q -p no:huggingface_hub \
		tests/conformance/test_transformers_4.py

test-olmo-and-trl: $(TRAINERS)/installed
	PYTHONPATH=$(abspath $(TRAINERS)) $(BIN)/pytest -q $(IN_PARALLEL) $(TRAINER_CASES) $(TRAINER_TESTS)

test-torchtitan: $(TITAN)/installed
	PYTHONPATH=$(abspath monitor):$(abspath hooks) $(TITAN)/bin/python -m pytest -q \
		$(TRAINER_CASES) tests/conformance/test_torchtitan_4.py

test-megatron-lm: .venv/megatron-$(MEGATRON)/installed
	PYTHONPATH=$(abspath $(<D)) $(BIN)/pytest -q --numprocesses 2 -m "$(MEGATRON_TESTS)" \
		tests/test_megatron_lm*.py

test-megatron-bridge: $(BRIDGE)/installed .venv/megatron-0.21.0/installed
	PYTHONPATH=$(abspath $(BRIDGE)):$(abspath .venv/megatron-0.21.0) $(BIN)/pytest -q \
		--numprocesses 2 -m megatron_lm tests/test_megatron_bridge.py

# One suite runs with torch's thread pool.
test-newest: export OMP_NUM_THREADS := 2
test-newest: $(NEWEST)/installed
	$(NEWEST)/bin/python -c "import sys, torch; print('Python', sys.version, 'torch', torch.__version__)"
	$(NEWEST)/bin/python -m pytest -q $(IN_PARALLEL) $(CORE_TESTS) -k "not megatron and not inductor"

test-all: export TAB_MODELS := all
test-all: MEGATRON_TESTS := megatron_lm
test-all: TRAINER_CASES :=
test-all: test test-frameworks test-diagnosis test-tab test-buckets test-conformance
test-all: test-olmo-and-trl test-torchtitan test-docs test-release
test-all: test-loggers test-triton test-megatron-lm test-megatron-bridge test-newest
	$(MAKE) test-megatron-lm MEGATRON=0.19.2 MEGATRON_TESTS=megatron_lm

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

score: .venv/dev.installed
	PYTHONPATH=tests $(BIN)/python -m corpus.score $(RECIPES)

corpus: $(CORPUS)/installed $(STACKS)/installed .venv/megatron-0.21.0/installed
	OMP_NUM_THREADS=1 PYTHONPATH=tests:examples $(CORPUS)/bin/python -m corpus.refresh $(RECIPES)

bench: .venv/dev.installed
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/attention_and_experts.py
	$(BIN)/python benchmarks/bandwidth.py
	$(BIN)/python benchmarks/host_time.py
	$(BIN)/python benchmarks/compiled_layer.py
	$(BIN)/python benchmarks/machine_code.py
	$(BIN)/python benchmarks/memory_traffic.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/new_rows.py
	$(BIN)/python benchmarks/stored.py
	$(BIN)/python benchmarks/many_ranks.py

gpu: .venv/gpu/installed
	.venv/gpu/bin/python -m shardscope doctor
	NVIDIA_TF32_OVERRIDE=0 .venv/gpu/bin/python -m pytest -q --numprocesses 8 -m "not simulated" \
		$(GPU_TESTS)
	.venv/gpu/bin/python benchmarks/on_gpu.py

# It takes the torch that the machine has, if any, since that fits the driver.
.venv/gpu/installed: setup.cfg
	@nvidia-smi --list-gpus || (echo "make gpu needs an NVIDIA GPU, and its driver" && false)
	$(PYTHON) -m venv --system-site-packages .venv/gpu
	.venv/gpu/bin/python -m pip install --quiet --disable-pip-version-check \
		--editable ".[cpu]" hypothesis pytest pytest-timeout pytest-xdist
	.venv/gpu/bin/python -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	@touch $@

.venv/demo.installed: setup.cfg requirements-dev.txt
	@echo "Setting up .venv, which takes a few minutes the first time"
	$(PYTHON) -m venv .venv
	$(INSTALL) --constraint requirements-dev.txt torch
	$(INSTALL) --constraint requirements-dev.txt --editable ".[cpu]"
	@touch $@

.venv/dev.installed: .venv/demo.installed
	$(INSTALL) --requirement requirements-dev.txt
	@touch $@

# Apart from the other packages, because the trainers import whichever of these they find.
$(STACKS)/installed: .venv/dev.installed requirements-stacks.txt
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu $(INSTALL) --no-deps --no-build-isolation --upgrade \
		--target $(STACKS) --requirement requirements-stacks.txt
	@touch $@

$(TRAINERS)/installed: .venv/dev.installed requirements-trainers.txt
	$(INSTALL) --no-deps --no-compile --upgrade --target $(TRAINERS) \
		--requirement requirements-trainers.txt
	@touch $@

$(TITAN)/installed: requirements-titan.txt
	$(PYTHON) -m venv $(TITAN)
	$(TITAN)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile \
		--requirement requirements-titan.txt
	$(TITAN)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile --no-deps \
		torchtitan==0.4.0
	@touch $@

# An environment that also sees the packages of .venv.
SITE_PACKAGES := -c "import sysconfig; print(sysconfig.get_path('purelib'))"
$(BUCKETS)/installed $(CORPUS)/installed $(LOGGERS)/installed: .venv/%/installed: .venv/dev.installed requirements-%.txt
	$(PYTHON) -m venv --without-pip $(@D)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE_PACKAGES))')" \
		> "$$($(@D)/bin/python $(SITE_PACKAGES))/dev.pth"
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check \
		--requirement requirements-$*.txt
	@touch $@

$(TRANSFORMERS_4)/installed: .venv/dev.installed
	$(INSTALL) --no-deps --upgrade --target $(TRANSFORMERS_4) \
		transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2
	@touch $@

.venv/triton-%/installed: .venv/dev.installed
	$(INSTALL) --no-deps --upgrade --target $(@D) triton==$*
	@touch $@

# Wheels of megatron-core have Megatron-LM's training loop from 0.19 on. They ask for Python 3.12,
# but run on 3.11.
.venv/megatron-%/installed: .venv/dev.installed
	$(INSTALL) --no-deps --ignore-requires-python --python-version 3.12 --only-binary :all: \
		--upgrade --target $(@D) megatron-core==$* emerging-optimizers==0.3.0
	@touch $@

# These ask for Python 3.12 and a newer glibc. The tests use none of their compiled code.
$(BRIDGE)/installed: .venv/dev.installed requirements-bridge.txt
	$(INSTALL) --no-deps --ignore-requires-python --python-version 3.12 --only-binary :all: \
		--platform manylinux_2_39_x86_64 --upgrade --target $(@D) \
		--requirement requirements-bridge.txt
	@touch $@

# The newest torch that conda-forge has for a CPU, on the newest Python that it is built for.
$(NEWEST)/installed: setup.cfg requirements-dev.txt
	micromamba create --yes --quiet --prefix $(abspath $(NEWEST)) --override-channels \
		--channel conda-forge "pytorch-cpu>=2.14" "python>=3.13" pip
	$(NEWEST)/bin/python -m pip install --quiet --disable-pip-version-check \
		--editable ".[cpu,pandas,remote]" hypothesis pytest pytest-timeout pytest-xdist
	@touch $@
