PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

# SGLang starts in a third of the time once its bytecode is cached.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test exactness lint types lock

demo: $(READY)
	$(BIN)/spectre demo $(ARGS)

test: $(READY)
	$(BIN)/pytest $(ARGS)

# On a GPU where there is one, with SGLang's own attention, CUDA graphs and overlap scheduler.
exactness: $(READY)
	SPECTRE_TEST_NO_FORK=1 $(BIN)/pytest tests/verify tests/engine/miniature \
		tests/engine/test_exactness.py tests/engine/test_endpoint.py $(ARGS)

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
