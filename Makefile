# `make` sets everything up and runs the pipeline. `make test` sets up and runs the tests.
# PYTHON only installs uv, so its version does not matter. uv finds or downloads the one in .python-version.
PYTHON ?= python3
UV_VERSION := 0.14.1
UV := .tools/bin/uv
UV_STAMP := .tools/uv-$(UV_VERSION)
PEERS := benchmarks/peer_environment
DEVICE := cpu
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: repro test lint check-lock sources bench results setup

repro: setup .git
	parley repair
	@# DVC parses params.yaml before any stage runs, and its errors do not name the cause.
	parley validate
	dvc repro

test: setup
	pytest -n 2 --dist loadfile

lint: setup
	ruff check .
	ruff format --check .
	mypy

# Rewrites the source dependencies in dvc.yaml from the imports, and the params reference from the schema.
sources: setup
	python -m tests.declare_sources
	python -m tests.document_params

check-lock: $(UV_STAMP)
	$(UV) lock --check
	$(UV) lock --check --project $(PEERS)

# JAXMARL is a checkout of JaxMARL with its environment in .venv. docs/speed.md lists the PARTS.
bench: setup $(PEERS)/.venv/installed
	python -m benchmarks.peers $(PARTS) --device $(DEVICE) $(if $(JAXMARL),--jaxmarl "$(JAXMARL)")

results: setup
	python -m benchmarks.results

setup: .venv/installed

# --frozen installs the lock as it is, where --locked would resolve again behind a mirror.
# --inexact keeps packages that the user added, such as the dependencies of a custom environment.
# The sisl extra is left out, since it compiles Box2D, which only multiwalker uses.
.venv/installed: pyproject.toml uv.lock .python-version | $(UV_STAMP)
	$(UV) sync --frozen --inexact --all-extras --no-extra sisl
	touch $@

$(PEERS)/.venv/installed: $(PEERS)/pyproject.toml $(PEERS)/uv.lock | $(UV_STAMP)
	$(UV) sync --frozen --project $(PEERS)
	touch $@

# Some distributions omit pip or ensurepip, so this tries pip, then venv, then an installed uv.
# It runs in /, because a pyenv shim fails where .python-version names a version that pyenv lacks.
$(UV_STAMP):
	rm -rf .tools
	@echo "Installing uv $(UV_VERSION) into .tools"
	@cd / && tools="$(CURDIR)/.tools" && requirement="--quiet --only-binary :all: uv==$(UV_VERSION)" && \
	if $(PYTHON) -m pip --version >/dev/null 2>&1; then \
		$(PYTHON) -m pip install --target "$$tools" $$requirement; \
	elif $(PYTHON) -m venv "$$tools" >/dev/null 2>&1; then \
		"$$tools/bin/python" -m pip install $$requirement; \
	elif command -v uv >/dev/null; then \
		rm -rf "$$tools" && uv pip install --target "$$tools" $$requirement; \
	else \
		echo "Cannot install uv: $(PYTHON) has neither pip nor venv. Install one of them, or uv." >&2; exit 1; \
	fi
	touch $@

# A downloaded archive has no repository. DVC requires one, and `dvc exp run` also requires a commit.
.git:
	git init --quiet
	git add .
	git -c user.name=Parley -c user.email=parley@localhost -c commit.gpgsign=false commit -qnm "Import Parley"
