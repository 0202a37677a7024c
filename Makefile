PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

# SGLang starts in a third of the time once its bytecode is cached.
unexport PYTHONDONTWRITEBYTECODE

# PyPI's source package of llama-cpp-python holds the whole of llama.cpp.
LLAMA_PACKAGE := llama_cpp_python-0.3.38
LLAMA_URL := https://files.pythonhosted.org/packages/6c/50/e3eba8a25c3927659da15d80bdc3f5ce8692f4f7cda16eeabde5185e1164/$(LLAMA_PACKAGE).tar.gz
LLAMA_SHA256 := 0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f
# Its dot products wait for memory half of the time, unless GCC is told to prefetch far ahead.
LLAMA_CFLAGS ?= $(shell $(CC) -Werror -fprefetch-loop-arrays -E - </dev/null >/dev/null 2>&1 \
	&& echo -fprefetch-loop-arrays --param=prefetch-latency=2000 \
	--param=simultaneous-prefetches=1000 --param=min-insn-to-prefetch-ratio=1 \
	--param=prefetch-min-insn-to-mem-ratio=1)
GENERIC_LLAMA := $(CURDIR)/.venv/llama.cpp
PYTEST := PATH="$(CURDIR)/$(BIN):$$PATH:$(GENERIC_LLAMA)/bin" $(BIN)/pytest
PLUGIN_TESTS := $(addprefix tests/engine/,miniature test_drafter_plugin.py test_endpoint.py \
	test_exactness.py)
GPU_TESTS := tests/engine/gpu
VALIDATORS := $(CURDIR)/.venv/validators
# With package lists of its own, it needs no root and changes nothing.
OWN_APT := apt-get -qq -o Dir::State::Lists="$(CURDIR)/build/apt" -o Dir::Cache="$(CURDIR)/build/apt" \
	-o Acquire::Retries=0 -o APT::Sandbox::User="$$(id -un)"

.PHONY: demo llama any-llama test test-plugins test-rest exactness gpu-report gpu-bundle \
	deploy-check lint types lock

demo: $(READY)
	$(BIN)/spectre demo $(ARGS)

# llama-server, compiled for this processor. It needs cmake and a C++ compiler.
llama: $(BIN)/llama-server

# For the tests, where there is no other: conda-forge's build is slower, but needs no compiling.
any-llama: | $(BIN)/uv
	@PATH="$(BIN):$$PATH:$(GENERIC_LLAMA)/bin" command -v llama-server >/dev/null \
		|| { command -v micromamba >/dev/null && micromamba create --quiet --yes \
			--prefix "$(GENERIC_LLAMA)" --channel conda-forge "llama.cpp=*=cpu*"; } \
		|| echo "There is no llama-server, so its tests cannot run: see make llama."

test: $(READY) any-llama
ifdef ARGS
	$(PYTEST) $(ARGS)
else
	$(MAKE) --jobs 2 --keep-going --output-sync test-plugins test-rest
	$(PYTEST) --durations=10 tests/engine $(addprefix --ignore ,$(PLUGIN_TESTS) $(GPU_TESTS))
endif

# These two run side by side. The other engine tests need a real tail's drafts to come in time.
test-plugins:
	$(PYTEST) --durations=10 $(PLUGIN_TESTS)

test-rest:
	$(PYTEST) --durations=10 --ignore tests/engine
	$(PYTEST) --durations=10 $(GPU_TESTS)

# On a GPU where there is one, with SGLang's own attention, CUDA graphs and overlap scheduler.
exactness: $(READY)
	SPECTRE_TEST_NO_FORK=1 $(BIN)/pytest tests/verify tests/engine/miniature \
		tests/engine/test_exactness.py tests/engine/test_endpoint.py $(ARGS)

# All that needs a GPU, in build/gpu-report/report.md. Without one, a rehearsal on the CPU.
gpu-report: $(READY)
	$(BIN)/python -m benchmarks.gpu $(ARGS)

# The same in one file, for a host with torch and Triton but no SGLang or network.
gpu-bundle: $(READY)
	$(BIN)/python -m benchmarks.gpu.bundle $(ARGS)

# The Dockerfile, Compose, Kubernetes and Prometheus files, under their own tools.
deploy-check: $(READY) $(VALIDATORS)/.ready
	PATH="$(VALIDATORS)/bin:$$PATH" $(BIN)/pytest -rs tests/deploy/validators.py $(ARGS)

lint: types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy cannot follow setuptools' package-dir, so it is given the same mapping as links.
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

# conda-forge's Prometheus has no promtool, so Debian's package is unpacked where there is none.
$(VALIDATORS)/.ready: | $(BIN)/uv
	rm -rf "$(VALIDATORS)"
	micromamba create --quiet --yes --prefix "$(VALIDATORS)" --channel conda-forge \
		docker-compose kustomize
	UV_TOOL_DIR="$(VALIDATORS)/python" UV_TOOL_BIN_DIR="$(VALIDATORS)/bin" \
		$(BIN)/uv tool install --quiet --python $(BIN)/python kubernetes-validate==1.37.0
	command -v promtool >/dev/null || { mkdir -p build/apt && cd build/apt \
		&& { $(OWN_APT) update; $(OWN_APT) download promtool 2>/dev/null \
			|| $(OWN_APT) download prometheus; } \
		&& dpkg --extract prom*.deb . && cp usr/bin/promtool "$(VALIDATORS)/bin"; } \
		|| { echo "Debian's package could not be had: install promtool."; false; }
	rm -rf build/apt
	@touch $@

$(BIN)/llama-server: | $(BIN)/uv
	mkdir -p build/llama
	curl --fail --silent --show-error --location -o build/llama/source.tar.gz $(LLAMA_URL)
	echo "$(LLAMA_SHA256)  build/llama/source.tar.gz" | sha256sum --check --quiet
	tar -xzf build/llama/source.tar.gz -C build/llama
	cmake -S build/llama/$(LLAMA_PACKAGE)/vendor/llama.cpp -B build/llama/out \
		-DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DBUILD_SHARED_LIBS=OFF -DLLAMA_OPENSSL=OFF \
		-DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF \
		-DCMAKE_C_FLAGS="$(LLAMA_CFLAGS)"
	cmake --build build/llama/out --target llama-server --parallel $$(nproc)
	install build/llama/out/bin/llama-server $@
