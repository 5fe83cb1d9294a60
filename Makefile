# Short names for the usual commands. The build itself is CMake's: see CMakePresets.json.

# One compiler for each core, as far as memory allows 1.5 GB for each.
JOBS ?= $(shell cat /proc/meminfo /sys/fs/cgroup/memory.max 2>/dev/null | awk -v n=$$(nproc) ' \
	/^MemAvailable/ { fit = $$2 / 1.5e6 } /^[0-9]+$$/ { fit = $$1 / 1.5e9 } \
	fit && fit < n { n = fit } END { print n < 1 ? 1 : int(n) }')
MUSTER_WERROR ?= OFF

PREFIX ?= /usr/local

# $(call build,PRESET,TESTS ON OR OFF,MORE OPTIONS)
build = cmake --preset $(1) --log-level=WARNING -DMUSTER_BUILD_TESTS=$(2) -DMUSTER_BUILD_PYTHON=OFF \
	-DMUSTER_WERROR=$(MUSTER_WERROR) $(3) >/dev/null && cmake --build --preset $(1) -j$(JOBS)
build_programs = $(call build,release,OFF) --target muster_cli fashion_mnist
build_everything = python=$$(scripts/python-env) && \
	$(call build,release,ON,-DMUSTER_BUILD_PYTHON=ON -DPython_EXECUTABLE="$$python")

.PHONY: all install wheel demo test test-interop test-asan test-tsan lint format bench soak fuzz clean help
.NOTPARALLEL:

all: ## Build build/bin/muster and build/bin/fashion-mnist
	@scripts/install-packages build
	@$(build_programs)

install: ## Install the command, headers and libraries in PREFIX (/usr/local)
	@scripts/install-packages build
	@$(call build,release,OFF) --target muster_cli muster_c muster_cxx
	cmake --install build --prefix "$(PREFIX)"

wheel: ## Build a wheel that carries its libraries, in dist/
	@scripts/install-packages build python
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) scripts/build-wheel

demo: ## Train twice, once while workers are killed, and compare the weights
	@scripts/install-packages build demo
	@$(build_programs)
	@scripts/demo

test: ## Build and run the tests
	@scripts/install-packages build python test
	@$(build_everything)
	ctest --preset release -j2 $(ARGS)

test-interop: ## Test against real launchers and other systems' clients, installed on first use
	@scripts/install-packages build python test interop operations
	@$(build_everything)
	@failed=; for test in tests/interop/*_test; do \
		echo "== $$test"; $$test || failed="$$failed $$test"; \
	done; [ -z "$$failed" ] || { echo "Failed:$$failed" >&2; exit 1; }

test-asan: ## The tests under AddressSanitizer and UndefinedBehaviorSanitizer
test-tsan: ## The tests under ThreadSanitizer
test-asan test-tsan: test-%:
	@scripts/install-packages build test
	@$(call build,$*,ON) $(if $(TARGETS),--target $(TARGETS))
	ctest --preset $* -j2 $(ARGS)

lint: ## Check formatting, and run the linters
	@scripts/install-packages build python test bench lint
	scripts/lint

format: ## Reformat the C++ and Python code
	@scripts/install-packages python lint
	scripts/lint --format

bench: ## Measure speed and recovery, beside the peers
	@scripts/install-packages build python test bench interop operations
	@$(build_everything)
	python3 bench/collectives/compare.py
	python3 bench/collectives/resources.py
	python3 bench/collectives/slow_network.py
	python3 bench/recovery.py
	python3 bench/failover.py
	python3 bench/training/throughput.py
	python3 bench/training/kills.py
	python3 bench/training/healing.py
	python3 bench/coordination.py
	python3 bench/lighthouse.py
	python3 bench/scale/measure.py
	PYTHONPATH=build/python "$$(scripts/python-env)" bench/python_overhead.py

soak: ## Train in full with every worker count and transport, and then through 2,000 faults
	@scripts/install-packages build demo interop
	@$(build_programs)
	scripts/soak $(ARGS)
	tests/interop/soak_test --faults 2000

fuzz: ## Fuzz each parser for ten minutes
	tests/fuzz/run $(ARGS)

clean: ## Remove what was built
	rm -rf build build-wheel dist

help: ## Show this list
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-13s %s\n", $$1, $$2 }' Makefile
	@echo 'JOBS=N sets the number of compilers. ARGS goes to ctest, scripts/soak or tests/fuzz/run.'
