# Each target sets up .venv first if it has to. `make test ARGS="-k alpha"` passes options to pytest.
PYTHON ?= python3
JOBS ?= 2
BIN := .venv/bin

.DEFAULT_GOAL := help
.PHONY: help install install-dev demo test test-slow lint format api docs pictures

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-12s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

install: .venv/.installed ## Install Cockpit into .venv

install-dev: .venv/.installed-dev ## Add what the tests and the lint need

demo: install ## Train a small network and draw its panel
	$(BIN)/cockpit demo

test: install-dev ## Run all tests but the slow ones
	$(BIN)/python -m pytest -n $(JOBS) -m "not slow" $(ARGS)

test-slow: install-dev ## Run the slow tests
	$(BIN)/python -m pytest -n $(JOBS) -m slow $(ARGS)

lint: install-dev ## Check style, format, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install-dev ## Sort the imports and format the code
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .

api: install-dev ## Redraw docs/api.md, the pinned signatures, and the code's texts in the docs
	$(BIN)/python -m tools.api

docs: install-dev ## Build the site into build/site; a broken link or anchor fails it
	$(BIN)/python -m sphinx --conf-dir docs --fresh-env --nitpicky --fail-on-warning --quiet . build/site

pictures: install-dev ## Redraw the pictures of the docs; the logs stay in .pictures_cache
	$(BIN)/python -m tools.pictures $(ARGS)

# pip comes last into a new environment, so one that was left half made is made again.
$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: requirements.txt setup.cfg | $(BIN)/pip
	$(BIN)/python -m pip install -r requirements.txt -e .
	@touch $@

.venv/.installed-dev: requirements-dev.txt .venv/.installed
	$(BIN)/python -m pip install -r requirements-dev.txt
	@touch $@
