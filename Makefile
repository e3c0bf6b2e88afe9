PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet -c constraints.txt
PARALLEL := --numprocesses auto --maxprocesses 8 --dist worksteal
ON_CLUSTERS := tests/system/test_cluster.py tests/system/test_ray_submit.py tests/outside tests/product
# Where the system allows it, Ray runs with no route out: see scripts/sealed.
SEALED ?= $(shell scripts/sealed true 2>/dev/null && echo scripts/sealed)
# Tests start hundreds of processes, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo install check test test-ray test-clusters test-embedded test-without-ray test-fast check-kernels check-slurm lint generate bench

demo: $(VENV)/.core
	$(SEALED) $(BIN)/repertory train pendulum-sac --actors 2 --shards 2

install: $(VENV)/.dev

check: $(VENV)/.dev
	$(MAKE) --jobs 4 --keep-going --output-sync --no-print-directory test-ray test-without-ray lint

# Tests on Ray mostly wait, so they run in two sealed networks, beside the others.
test: $(VENV)/.dev
	$(MAKE) --jobs 3 --keep-going --output-sync --no-print-directory test-ray test-without-ray

test-ray: test-clusters test-embedded

test-clusters: $(VENV)/.dev
	scripts/sealed $(BIN)/pytest -m ray $(ON_CLUSTERS)

test-embedded: $(VENV)/.dev
	scripts/sealed $(BIN)/pytest -m ray $(addprefix --ignore=,$(ON_CLUSTERS))

test-without-ray: $(VENV)/.dev
	scripts/sealed nice $(BIN)/pytest -m "not ray" $(PARALLEL)

test-fast: $(VENV)/.dev
	$(SEALED) $(BIN)/pytest -m "not slow" $(PARALLEL)

# Half an hour. NEON needs Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.
check-kernels: $(VENV)/.dev
	nice $(BIN)/python -m tests.learner.random_programs 50000
	nice $(BIN)/python -m tests.learner.random_programs 1000 --neon

# Ten minutes, as root. It needs Debian's slurmctld, slurmd, slurm-client and munge.
check-slurm: $(VENV)/.dev
	scripts/sealed $(BIN)/pytest tests/system/slurm.py

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	nice $(BIN)/mypy
	$(BIN)/lint-imports
	scripts/generate-protos --check

generate: $(VENV)/.dev
	scripts/generate-protos
	$(BIN)/python deploy/grafana/build_dashboard.py > deploy/grafana/dashboards/repertory.json
	$(BIN)/python scripts/generate_reference.py

# One at a time, and hours in all. For some of them: make bench AGAINST_PEERS=replay ALONE= WITH_ROBOTS= WITH_D3RLPY=
AGAINST_PEERS ?= learner_updates replay whole_run time_to_return race_ppo race_atari
ALONE ?= start_and_exit cpu_time actor threads machines simulators gpu_defaults resident fan_in driver_scale scaling outside tls chaos driver_kills replay_saves soak learning small_tasks steering curriculum many_tasks diagnosis offline self_play
WITH_ROBOTS ?= sparse
WITH_D3RLPY ?= race_offline
bench: $(VENV)/.dev .venv-peers/.ready build/robots build/d3rlpy
	for name in $(AGAINST_PEERS); do scripts/sealed .venv-peers/bin/python -m benchmarks.$$name || exit; done
	for name in $(ALONE); do scripts/sealed $(BIN)/python -m benchmarks.$$name || exit; done
	for name in $(WITH_ROBOTS); do PYTHONPATH=$(CURDIR)/build/robots scripts/sealed $(BIN)/python -m benchmarks.$$name || exit; done
	for name in $(WITH_D3RLPY); do PYTHONPATH=$(CURDIR)/build/d3rlpy scripts/sealed $(BIN)/python -m benchmarks.$$name || exit; done

build/robots build/d3rlpy: build/%: benchmarks/%.txt | $(VENV)/.dev
	$(BIN)/pip install --quiet --no-deps --upgrade --target $@ -r $<

.venv-peers/.ready: pyproject.toml benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet -r benchmarks/peers.txt -e ".[mujoco,atari,plot]"
	touch $@

$(VENV)/.core: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP) -e .
	touch $@

$(VENV)/.dev: $(VENV)/.core
	$(PIP) -e ".[dev]"
	touch $@
