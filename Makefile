PYTHON ?= python
VERSION ?= latest
OUT ?= gpu-check

.PHONY: style quality test test-slow test-sweeps test-export test-upstream test-common test-versions check-upstream gpu-check

style:
	$(PYTHON) -m ruff check --fix
	$(PYTHON) -m ruff format

quality:
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) utils/check_types.py

test:
	$(PYTHON) -m pytest -n auto --dist worksteal

# Only what `make test` leaves out: installs, real models, several processes and kills. It downloads from the Hub and PyPI.
test-slow:
	RUN_SLOW=1 $(PYTHON) -m pytest -n auto --dist worksteal -m "slow and not sweep"

# Promises that the two above test on a sample, on every model, family or file operation.
test-sweeps:
	RUN_SLOW=1 $(PYTHON) -m pytest -n auto --dist worksteal -m sweep

# Every patch alone on the release's source archive, or in the test files of CLONE. FEATURES="a b" picks some.
test-export:
	$(PYTHON) utils/check_export.py $(if $(CLONE),--clone "$(CLONE)") $(FEATURES)

# Upstream's own tests and checks, from a clone of it.
test-upstream:
	$(if $(CLONE),,$(error Name a clone of transformers: make test-upstream CLONE=path))
	$(PYTHON) utils/judge_upstream.py "$(CLONE)" $(FEATURES)

# All of upstream's common test mixins, on stock and on the fork.
test-common:
	RUN_SLOW=1 $(PYTHON) -m pytest -n auto -rP tests/fork/test_common_mixins.py -k test_everything

# The core tests in two new environments: at the oldest versions of torch and others that are allowed, and at the newest.
test-versions:
	$(PYTHON) utils/check_versions.py

check-upstream:
	$(PYTHON) utils/check_upstream.py $(VERSION) $(FEATURES)

# The benchmarks and tests that need a GPU, in under ten minutes. Each writes to a file in OUT as it goes.
gpu-check:
	$(PYTHON) benchmark/gpu_check.py "$(OUT)" $(if $(DATA),--data "$(DATA)")
