PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint install

demo: install
	$(BIN)/forwhom run demo

# Two files at a time, since many tests wait on processes. Idle threads must then not spin.
test: install
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

install: .venv/installed

# The links give the source folders the import name that they have in the wheel.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	mkdir -p .venv/src/forwhom
	for folder in pipeline operators conf; do ln -sfn ../../../$$folder .venv/src/forwhom/$$folder; done
	ln -sf ../../../api/__init__.py .venv/src/forwhom/__init__.py
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
