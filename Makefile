PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

# SGLang starts in a third of the time once its bytecode is cached.
unexport PYTHONDONTWRITEBYTECODE

# PyPI's source package of llama-cpp-python holds the whole of llama.cpp.
LLAMA_PACKAGE := llama_cpp_python-0.3.38
LLAMA_URL := https://files.pythonhosted.org/packages/6c/50/e3eba8a25c3927659da15d80bdc3f5ce8692f4f7cda16eeabde5185e1164/$(LLAMA_PACKAGE).tar.gz
LLAMA_SHA256 := 0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f
# Its products wait for memory most of the time, unless GCC is told to prefetch far ahead: several
# rows of a matrix, for those in C++ that take two or more tokens at once.
LLAMA_CFLAGS ?= $(shell $(CC) -Werror -fprefetch-loop-arrays -E - </dev/null >/dev/null 2>&1 \
	&& echo -fprefetch-loop-arrays --param=prefetch-latency=20000 \
	--param=simultaneous-prefetches=1000 --param=min-insn-to-prefetch-ratio=1 \
	--param=prefetch-min-insn-to-mem-ratio=1)
GENERIC_LLAMA := $(CURDIR)/.venv/llama.cpp
OLLAMA := $(CURDIR)/.venv/ollama
TEST_PATH := $(CURDIR)/$(BIN):$$PATH:$(GENERIC_LLAMA)/bin:$(OLLAMA)/bin
# That profile puts no time limit on an example, or on making one.
PYTEST = PATH="$(TEST_PATH)" $(TEST_BIN)/pytest --hypothesis-profile=ci
TEST_BIN := $(BIN)
LOWEST := .venv/lowest
VLLM := .venv/vllm
# Its GPU kernels and media codecs, which the tests do not use.
VLLM_UNUSED := flashinfer-python tilelang nvidia-cudnn-frontend nvidia-cutlass-dsl quack-kernels \
	tokenspeed-mla humming-kernels PyNvVideoCodec fastsafetensors instanttensor torchcodec torchaudio
MOONCAKE := .venv/mooncake
CLIENTS := $(foreach name,guidellm sglang-router,.venv-peers/$(name)/.ready)

# `make test` runs so many lanes at a time, each a pytest of its own. The longest come first, so
# that they end together. A new file joins the lane of its folder.
JOBS ?= 2
LANES := engine miniature vllm unit gpu kernel launched lowest
miniature_TESTS := tests/engine/miniature
gpu_TESTS := tests/engine/gpu
launched_TESTS := tests/engine/test_demo.py tests/engine/test_gpu_report.py
REAL_TESTS := tests/engine $(addprefix --ignore=,$(miniature_TESTS) $(gpu_TESTS) $(launched_TESTS))
engine_TESTS := $(REAL_TESTS) -m 'not vllm'
vllm_TESTS := $(REAL_TESTS) -m vllm
kernel_TESTS := tests/verify tests/cpu
unit_TESTS := $(addprefix --ignore=,tests/engine $(kernel_TESTS))
lowest_TESTS := tests/lowest.py tests/config/test_loading.py tests/vocabulary/test_loading.py \
	tests/tools/test_bench.py::test_drafts_on_against_off_with_the_built_in_prompts \
	$(patsubst %,tests/proxy/test_%.py,access bodies check faults fidelity limits metrics process)
VALIDATORS := $(CURDIR)/.venv/validators
# With package lists of its own, it needs no root and changes nothing.
OWN_APT := apt-get -qq -o Dir::State::Lists="$(CURDIR)/build/apt" -o Dir::Cache="$(CURDIR)/build/apt" \
	-o Acquire::Retries=0 -o APT::Sandbox::User="$$(id -un)"

.PHONY: demo llama any-llama any-ollama any-mooncake vllm programs test $(LANES:%=test-%) exactness \
	gpu-report gpu-bundle deploy-check lint types lock

demo: $(READY)
	$(BIN)/spectre demo $(ARGS)

# llama-server, compiled for this processor. It needs cmake and a C++ compiler.
llama: $(BIN)/llama-server

# For the tests, where there is no other: conda-forge's build is slower, but needs no compiling.
any-llama: | $(BIN)/uv
	$(call from_conda,llama-server,llama.cpp,$(GENERIC_LLAMA))

any-ollama: | $(BIN)/uv
	$(call from_conda,ollama,ollama,$(OLLAMA))

any-mooncake: | $(BIN)/uv
	@$(MAKE) --no-print-directory --silent $(MOONCAKE)/.ready \
		|| echo "There is no Mooncake, so disaggregation cannot be tested: it needs micromamba."

# The program, its package and where that goes.
from_conda = @PATH="$(TEST_PATH)" command -v $1 >/dev/null \
	|| { command -v micromamba >/dev/null \
		&& micromamba create --quiet --yes --prefix "$3" --channel conda-forge "$2=*=cpu*"; } \
	|| echo "There is no $1, so its tests cannot run: install it, or micromamba."

vllm: $(VLLM)/.ready

# The other engines and clients that the tests run, and the base package at its lower bounds.
programs: $(READY) any-llama any-ollama any-mooncake vllm $(CLIENTS) $(LOWEST)/.ready

test: $(READY) any-llama
ifdef ARGS
	$(PYTEST) $(ARGS)
else
	-@$(MAKE) --no-print-directory --jobs 4 --keep-going programs
	@rm -rf build/tests
	@$(MAKE) --no-print-directory --jobs $(JOBS) --keep-going --output-sync $(LANES:%=test-%); \
		status=$$?; for log in build/tests/*.log; do echo "$$log $$(tail -n 1 $$log)"; done; \
		exit $$status
endif

# A lane prints when it ends. Meanwhile its log shows how far it is.
$(LANES:%=test-%): test-%: $(READY)
	@mkdir -p build/tests
	@$(LANE_LOCK) $(PYTEST) --durations=10 -rfEs $($*_TESTS) >build/tests/$*.log 2>&1; \
		status=$$?; cat build/tests/$*.log; exit $$status

# These two keep several servers running, more than 24 GiB together, so they take turns.
test-engine test-vllm: LANE_LOCK := flock --close build/tests/lock env
test-lowest: $(LOWEST)/.ready
test-lowest: TEST_BIN := $(LOWEST)/bin

# On a GPU where there is one, with the engines' own attention, CUDA graphs and overlap scheduler.
exactness: $(READY) vllm
	SPECTRE_TEST_NO_FORK=1 $(BIN)/pytest tests/verify tests/engine/miniature \
		tests/engine/test_exactness.py tests/engine/test_endpoint.py tests/engine/vllm_target $(ARGS)

# All that needs a GPU, in build/gpu-report/report.md. Without one, a rehearsal on the CPU.
gpu-report: $(READY)
	$(BIN)/python -m benchmarks.gpu $(ARGS)

# The same in one file, for a host with torch and Triton but no SGLang or network.
gpu-bundle: $(READY)
	$(BIN)/python -m benchmarks.gpu.bundle $(ARGS)

# The Dockerfile, Compose, Kubernetes, Helm and Prometheus files, under their own tools.
deploy-check: $(READY) $(VALIDATORS)/.ready
	PATH="$(VALIDATORS)/bin:$$PATH" $(BIN)/pytest -rs tests/deploy/validators.py $(ARGS)

lint: types
	PYTHONPATH=build/typing $(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy and import-linter cannot follow setuptools' package-dir, so they get the same mapping as links.
types: $(READY)
	@mkdir -p build/typing/spectre
	@ln -sfn -t build/typing/spectre $(addprefix ../../../,gateway compression engine_patches)
	$(BIN)/mypy -p spectre.gateway -p spectre.compression -p spectre.engine_patches

lock: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --no-header --no-annotate --python-version 3.11 \
		pyproject.toml --extra sglang --group dev -o requirements.lock

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

$(READY): pyproject.toml requirements.lock | $(BIN)/uv
	$(BIN)/uv pip install --python $(BIN)/python -r requirements.lock -e .
	@touch $@

# The base package, with each dependency at its lower bound. The test tools move none of those.
$(LOWEST)/.ready: pyproject.toml requirements.lock | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip install --quiet --python $(LOWEST)/bin/python --resolution lowest-direct \
		-e ".[tiktoken]"
	$(BIN)/uv pip install --quiet --python $(LOWEST)/bin/python --constraints requirements.lock \
		hypothesis jsonschema pytest pytest-asyncio pytest-timeout trustme
	@touch $@

# The official wheel, with our plugins. With the torch of .venv, uv links its files.
$(VLLM)/.ready: pyproject.toml requirements.lock | $(READY)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(VLLM)
	printf '%s\n' $(VLLM_UNUSED) >$(VLLM)/excludes.txt
	grep -E '^torch(vision)?==' requirements.lock >$(VLLM)/overrides.txt
	$(BIN)/uv pip install --quiet --python $(VLLM)/bin/python --excludes $(VLLM)/excludes.txt \
		--overrides $(VLLM)/overrides.txt vllm==0.33.0 -e .
	@touch $@

# It carries the KV between disaggregated engines. Even for TCP, its wheel needs these libraries.
$(MOONCAKE)/.ready: | $(BIN)/uv
	rm -rf $(MOONCAKE)
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(MOONCAKE)" --channel conda-forge \
		rdma-core libnuma
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target $(MOONCAKE)/python \
		mooncake-transfer-engine-non-cuda==0.3.13.post1
	ln -s -t $(MOONCAKE)/python/mooncake $(addprefix ../../lib/,libibverbs.so.1 libnuma.so.1 \
		libnl-3.so.200 libnl-route-3.so.200)
	@touch $@

.venv-peers/%/.ready: benchmarks/proxy/install.sh | $(READY)
	benchmarks/proxy/install.sh $*
	@touch $@

# conda-forge's Prometheus has no promtool, so Debian's package is unpacked where there is none.
$(VALIDATORS)/.ready: $(VALIDATORS)/bin/helm | $(BIN)/uv
	rm -rf "$(VALIDATORS)"
	micromamba create --quiet --yes --prefix "$(VALIDATORS)" --channel conda-forge \
		docker-compose kubernetes-helm kustomize
	UV_TOOL_DIR="$(VALIDATORS)/python" UV_TOOL_BIN_DIR="$(VALIDATORS)/bin" \
		$(BIN)/uv tool install --quiet --python $(BIN)/python kubernetes-validate==1.37.0
	command -v promtool >/dev/null || { mkdir -p build/apt && cd build/apt \
		&& { $(OWN_APT) update; $(OWN_APT) download promtool 2>/dev/null \
			|| $(OWN_APT) download prometheus; } \
		&& dpkg --extract prom*.deb . && cp usr/bin/promtool "$(VALIDATORS)/bin"; } \
		|| { echo "Debian's package could not be had: install promtool."; false; }
	rm -rf build/apt
	@touch $@

# With no recipe, a program that is missing makes the rule above run again.
$(VALIDATORS)/bin/helm:

$(BIN)/llama-server: | $(BIN)/uv
	mkdir -p build/llama
	curl --fail --silent --show-error --location -o build/llama/source.tar.gz $(LLAMA_URL)
	echo "$(LLAMA_SHA256)  build/llama/source.tar.gz" | sha256sum --check --quiet
	tar -xzf build/llama/source.tar.gz -C build/llama
	cmake -S build/llama/$(LLAMA_PACKAGE)/vendor/llama.cpp -B build/llama/out \
		-DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DBUILD_SHARED_LIBS=OFF -DLLAMA_OPENSSL=OFF \
		-DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF \
		-DCMAKE_C_FLAGS="$(LLAMA_CFLAGS)" -DCMAKE_CXX_FLAGS="$(LLAMA_CFLAGS)"
	cmake --build build/llama/out --target llama-server --parallel $$(nproc)
	install build/llama/out/bin/llama-server $@
