# Every target sets up what it needs in .venv.
PYTHON ?= python3
override PYTHON := $(or $(shell command -v $(PYTHON)),$(PYTHON))
VENV := .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
BIN := $(VENV)/bin
NEW_ENOUGH := import sys; sys.exit(sys.version_info < (3, 11))

.PHONY: demo test test-slow test-gpu test-bounds lab export outputs site handout grade

demo: $(VENV)/.base
	$(BIN)/captionlib demo

lab: $(VENV)/.lab
	$(BIN)/jupyter lab nbs/index.ipynb

test: $(VENV)/.dev
	$(BIN)/python .ci/checks.py

test-slow: $(VENV)/.lab
	$(BIN)/python .ci/checks.py --slow

# Every decoder, search, stage and precision on a GPU against the CPU, then the timings. No download.
test-gpu: $(VENV)/.base
	$(BIN)/python .ci/gpu.py

# The notebooks, with the oldest requirements that settings.ini allows.
test-bounds:
	$(PYTHON) tools/bounds.py

# Format and clean the notebooks, then export them to captionlib/.
export: $(VENV)/.dev
	$(BIN)/ruff format --quiet nbs
	$(BIN)/nbdev_clean
	$(BIN)/nbdev_export

# Run notebooks and store their outputs: make outputs NB=nbs/index.ipynb
outputs: export
	$(BIN)/python tools/outputs.py $(NB)

# Build the website in _docs/ from the stored outputs. For a few pages only: make site NB=nbs/index.ipynb
site: $(VENV)/.base
	@command -v quarto >/dev/null || { echo "make site needs Quarto on PATH. Install it from" \
		"https://quarto.org/docs/get-started/, or with: conda install -c conda-forge quarto" >&2; exit 1; }
	$(BIN)/python tools/build_site.py $(NB)

# Write the chapters without their solutions to handout/, and the answers to handout-key.md.
handout:
	$(PYTHON) tools/handout.py

# Run the students' answers, and write their points to grades.csv: make grade FOLDER=submissions
grade: $(VENV)/.base
	$(BIN)/python tools/grade.py "$(FOLDER)"

$(VENV)/.base: settings.ini setup.py
	@$(PYTHON) -c '$(NEW_ENOUGH)' || $(BIN)/python -c '$(NEW_ENOUGH)' 2>/dev/null || { echo "captionlib needs" \
		"Python 3.11 or later. Name one, as in: make demo PYTHON=python3.11" >&2; exit 1; }
	$(BIN)/python -c '$(NEW_ENOUGH)' 2>/dev/null && test -x $(BIN)/pip || $(PYTHON) -m venv --clear $(VENV)
	$(BIN)/pip install --quiet $(PIP_FLAGS) -e .
	touch $@

$(VENV)/.lab: $(VENV)/.base
	$(BIN)/pip install --quiet $(PIP_FLAGS) -e ".[lab,dev,coco,onnx]"
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(BIN)/pip install --quiet $(PIP_FLAGS) -e ".[dev,coco,onnx]"
	touch $@
