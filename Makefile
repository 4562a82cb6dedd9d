PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
OLD_READER := .venv/transformers-4/installed
# The 8b shape needs a card of 80 GB.
SHAPES := 1b 8b

.PHONY: install demo test test-quick test-all test-gpu lint bench generate

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e '.[dev]'
	touch $@

demo: install
	$(BIN)/skerry demo

test: install .venv-skypilot/installed $(OLD_READER)
	$(BIN)/pytest -n 2 --dist worksteal -m 'not long'

test-quick: install
	$(BIN)/pytest -n 2 --dist worksteal -m 'not long and not process'

test-all: install .venv-skypilot/installed $(OLD_READER)
	$(BIN)/pytest -n 2 --dist worksteal

# Downloads nothing. In an image that has torch already: make test-gpu INSTALLED= BIN=/its/bin
test-gpu: install
	$(BIN)/python -c 'import torch; torch.cuda.init()'
	$(BIN)/python -m pytest tests/learner/test_cuda.py tests/common/test_codec.py -k cuda
	HF_HUB_OFFLINE=1 $(BIN)/python -m benchmarks.trainer --shapes $(SHAPES) \
	  --rows 96 --trl padded padding-free --fleet

# Real servers for the tests, from conda-forge. The tests that need one skip without it.
.tools/installed:
	micromamba create -qy -p $(CURDIR)/.tools -c conda-forge minio-server prometheus \
	  kubernetes-server kubernetes-client etcd
	touch $@

# An export must also load in transformers 4, on which many converters and servers are built.
$(OLD_READER): $(INSTALLED)
	$(BIN)/pip install -q --upgrade --no-deps --target $(@D) transformers==4.57.6 \
	  huggingface_hub==0.36.2 tokenizers==0.22.2 requests urllib3 charset_normalizer
	touch $@

.venv-skypilot/installed:
	$(PYTHON) -m venv .venv-skypilot
	.venv-skypilot/bin/pip install -q skypilot==0.14.1
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	.ci/typecheck
	proto/generate --check

# As root, on a quiet machine with 16 GB of memory and 40 GB of disk. It takes about 25 minutes.
bench: install .venv-torchft/installed
	$(BIN)/python -m benchmarks.speed bench-results
	$(BIN)/python -m benchmarks.launches

.venv-torchft/installed:
	$(PYTHON) -m venv .venv-torchft
	.venv-torchft/bin/pip install -q torch==2.13.0 numpy torchft==0.2.0 \
	  opentelemetry-sdk==1.39.1 opentelemetry-exporter-otlp-proto-http==1.39.1
	touch $@

# After a change to the .proto or to the recipe's schema.
generate: install
	proto/generate
	$(BIN)/python docs/generate_recipe.py > docs/recipe.md
