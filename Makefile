# Short names for the usual commands. The build itself is CMake's: see CMakePresets.json.

# One compiler for each core, as far as memory allows 1.5 GB for each.
JOBS ?= $(shell cat /proc/meminfo /sys/fs/cgroup/memory.max 2>/dev/null | awk -v n=$$(nproc) ' \
	/^MemAvailable/ { fit = $$2 / 1.5e6 } /^[0-9]+$$/ { fit = $$1 / 1.5e9 } \
	fit && fit < n { n = fit } END { print n < 1 ? 1 : int(n) }')
# Most tests wait more than they compute, and a few take a gigabyte or two.
TEST_JOBS ?= $(shell echo $$((2 * $(JOBS))))
SANITIZED_JOBS ?= $(shell echo $$((3 * $(JOBS) / 2)))
MUSTER_WERROR ?= OFF

PREFIX ?= /usr/local

# $(call configure,PRESET,TESTS ON OR OFF,MORE SETTINGS)
configure = scripts/configure $(1) MUSTER_BUILD_TESTS=$(2) MUSTER_WERROR=$(MUSTER_WERROR) $(3)
build = $(configure) && cmake --build --preset $(1) -j$(JOBS)
# The programs need nothing of the tests, but a folder that has the tests keeps them.
has_tests = $(shell grep -qs '^MUSTER_BUILD_TESTS:BOOL=ON' build/CMakeCache.txt && echo ON || echo OFF)
build_only = $(call build,release,$(has_tests)) --target
build_programs = $(build_only) muster_cli fashion_mnist
configure_everything = python=$$(scripts/python-env) && newer=$$(scripts/python-env --frameworks-base) && \
	$(call configure,release,ON,MUSTER_BUILD_PYTHON=ON Python_EXECUTABLE="$$python" \
	MUSTER_FRAMEWORKS_PYTHON="$$newer")
build_everything = $(configure_everything) && cmake --build --preset release -j$(JOBS)

.PHONY: all install wheel demo check build-tests test test-full test-interop test-gpu build-asan \
	build-tsan test-asan test-tsan lint format bench soak fuzz clean help
.NOTPARALLEL:

all: ## Build build/bin/muster and build/bin/fashion-mnist
	@scripts/install-packages build
	@$(build_programs)

install: ## Install the command, headers and libraries in PREFIX (/usr/local)
	@scripts/install-packages build
	@$(build_only) muster_cli muster_c muster_cxx
	cmake --install build --prefix "$(PREFIX)"

wheel: ## Build a wheel for any Linux with glibc 2.28, in dist/
	@scripts/install-packages build python wheel
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) scripts/build-wheel

demo: ## Train twice, once while workers are killed, and compare the weights
	@scripts/install-packages build demo
	@$(build_programs)
	@scripts/demo

check: ## Run the quick tests, and those of the folders that changed
	@[ $(has_tests) = ON ] || scripts/install-packages build python test
	@$(configure_everything)
	@scripts/check --jobs $(JOBS) --test-jobs $(TEST_JOBS) $(ARGS)

# torch and JAX are gigabytes, so they arrive while the compilers run.
build-tests:
	@scripts/install-packages build python test
	@scripts/python-env --frameworks >/dev/null & frameworks=$$!; \
		$(build_everything) && wait $$frameworks

test: build-tests ## Build and run the tests, with the newest torch and JAX
	ctest --preset release -j$(TEST_JOBS) $(ARGS)

test-full: build-tests ## Run all the other tests: sanitizers, real peers, the wheel and a soak
	@scripts/install-packages interop wheel
	@scripts/test-full $(PARTS)

test-interop: ## Test against real launchers and other systems' clients, installed on first use
	@scripts/install-packages build python test interop wheel
	@$(build_everything)
	@scripts/test-full interop

test-gpu: ## Check the wheel in dist/ on one GPU, with no network
	tests/gpu/run $(ARGS)

build-asan build-tsan: build-%:
	@scripts/install-packages build test
	@$(call build,$*,ON) $(if $(TARGETS),--target $(TARGETS))

test-asan: ## The tests under AddressSanitizer and UndefinedBehaviorSanitizer
test-tsan: ## The tests under ThreadSanitizer
test-asan test-tsan: test-%: build-%
	ctest --preset $* -j$(SANITIZED_JOBS) $(ARGS)

lint: ## Check formatting, and run the linters
	@scripts/install-packages build python test bench lint
	scripts/lint

format: ## Reformat the C++ and Python code
	@scripts/install-packages python lint
	scripts/lint --format

bench: ## Measure speed and recovery, beside the peers
	@scripts/install-packages build python test bench interop operations
	@$(build_everything)
	python3 bench/wide/run.py
	python3 bench/collectives/compare.py
	python3 bench/collectives/resources.py
	python3 bench/collectives/slow_network.py
	python3 bench/collectives/many_ranks.py
	python3 bench/recovery.py
	python3 bench/failover.py
	python3 bench/training/kills.py
	python3 bench/training/goodput.py
	python3 bench/training/frameworks.py
	python3 bench/training/healing.py
	python3 bench/training/checkpoints.py
	python3 bench/training/encryption.py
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
	@echo 'JOBS=N sets the number of compilers, and TEST_JOBS=N that of tests. PARTS picks from test-full.'
	@echo 'ARGS goes to ctest, scripts/check, scripts/soak, tests/gpu/run or tests/fuzz/run.'
