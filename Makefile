# Every target sets up what it needs in .venv.
PYTHON ?= python3
VENV := .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
BIN := $(VENV)/bin

.PHONY: demo test test-slow lab export outputs

demo: $(VENV)/.base
	$(BIN)/captionlib demo

lab: $(VENV)/.lab
	$(BIN)/jupyter lab nbs/index.ipynb

test: $(VENV)/.dev
	$(BIN)/python .ci/checks.py

test-slow: $(VENV)/.dev
	$(BIN)/python .ci/checks.py --slow

# Format and clean the notebooks, then export them to captionlib/.
export: $(VENV)/.dev
	$(BIN)/ruff format --quiet nbs
	$(BIN)/nbdev_clean
	$(BIN)/nbdev_export

# Run notebooks and store their outputs: make outputs NB=nbs/index.ipynb
outputs: export
	$(BIN)/python .ci/outputs.py $(NB)

$(VENV)/.base: settings.ini setup.py
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -e .
	touch $@

$(VENV)/.lab: $(VENV)/.base
	$(BIN)/pip install --quiet -e ".[lab,coco]"
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(BIN)/pip install --quiet -e ".[dev,coco]"
	touch $@
