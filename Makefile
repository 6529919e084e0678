MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
BIN := .venv/bin
CXX_SOURCES = $(shell find backends tests tools -name '*.cpp' -o -name '*.h' -o -name '*.c')

.PHONY: serve test test-slow sweep server-tests agents gpu-modules emulated fuzz soak lint format engine-facts schema wheels kit kit-rehearsal images release base-image

# A GGUF file needs no converter, and so no torch. While pip installs that, the engine is compiled by a process
# that ends with the server. MODEL goes through the environment to stay text.
export MODEL
NEEDS_TORCH = $(if $(filter %.gguf,$(lastword $(MODEL)))$(wildcard .venv/.convert),,yes)
COMPILING = setpriv --pdeathsig TERM $(BIN)/hybrid engine build --backends cpu --no-tools 2>&1 | cat
serve: .venv/.base
	$(if $(NEEDS_TORCH),$(COMPILING) & $(MAKE) .venv/.convert &&) exec $(BIN)/hybrid serve "$$MODEL" --auto $(ARGS)

# The tests start hybrid hundreds of times. Under PYTHONDONTWRITEBYTECODE each start would compile it again.
test: .venv/.dev
	$(BIN)/python -m compileall -q hybrid backends planner tools tests/support
	$(BIN)/hybrid engine build
	$(BIN)/pytest $(ARGS)

# The kernels in their other forms, and the plugin under ThreadSanitizer. Needs libsimde-dev.
test-slow: .venv/.dev
	$(BIN)/pytest -m slow $(ARGS)

# Every architecture in every placement, and the engine's tests of its ops. ARGS is a pattern for architectures.
sweep: .venv/.dev
	$(BIN)/python -m tests.sweep $(ARGS)
	$(if $(ARGS),,$(BIN)/pytest -s -m sweep)

# llama.cpp's tests of the routes that we share with it. ARGS go to pytest.
server-tests: .venv/.dev
	$(BIN)/pip install --quiet wget websockets
	$(BIN)/python -m tools.server_tests $(ARGS)

# The real coding agents, in a network namespace with nothing but loopback. Needs npm, iproute2 and unshare.
AGENTS ?= @anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.3 opencode-ai@1.19.5
agents: .venv/.dev
	$(BIN)/hybrid engine build
	npm install --prefix .venv/agents --no-fund --no-audit $(AGENTS)
	HYBRID_TEST_AGENTS="$(CURDIR)/.venv/agents/node_modules/.bin" unshare --net --map-root-user \
	  sh -c 'ip link set lo up && exec "$$@"' sh $(BIN)/pytest -s tests/agents $(ARGS)

# Compiles the real GPU modules and loads them, with no card. It needs micromamba and mmdebstrap.
gpu-modules: .venv/.dev
	$(BIN)/python -m tools.gpu_modules $(ARGS)

# The wheel in dist/ and the AVX512 image, on emulated processors. Needs root, mmdebstrap and Buildah.
emulated: .venv/.dev
	HYBRID_TEST_WHEEL="$$(ls -t dist/hybrid-*manylinux*.whl | head -n 1)" $(BIN)/pytest -s tests/emulated $(ARGS)

# 20,000 random inputs to each parser.
fuzz: .venv/.dev
	HYBRID_TEST_PROFILE=long $(BIN)/pytest -m fuzz $(ARGS)

# Several models that swap, under 200 faults. The disk that fills is a tmpfs that only this run sees.
soak: .venv/.dev
	mkdir -p .venv/small-disk
	unshare --mount --map-root-user sh -c 'mount -t tmpfs -o size=48m soak "$$0" && exec "$$@"' .venv/small-disk \
	  $(BIN)/python -m tools.soak --scripted --several --small-disk .venv/small-disk --requests 20000 --faults 200 $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: .venv/.dev
	$(BIN)/ruff check --fix --quiet . || true
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_SOURCES)

# Builds both CPU images, certifies each that this processor can run, and writes the combined report.
# IMAGE_ARGS go to `hybrid image build`, and ARGS to `hybrid certify`.
ISAS := avx512 avx2
images: .venv/.base
	set -e; for isa in $(ISAS); do $(BIN)/hybrid image build --isa $$isa $(IMAGE_ARGS); done

release: .venv/.convert images
	set -e; for isa in $(ISAS); do \
	  $(BIN)/hybrid certify --matrix certs/any-machine.toml --image hybrid:$$isa --out certs/recorded $(ARGS); \
	done
	$(BIN)/hybrid cert report certs/recorded --out certs

# Into dist/, with one for each GPU module in the cache. Needs micromamba.
wheels: .venv/.wheels
	$(BIN)/python -m tools.wheels $(ARGS)

# One archive in dist/ that builds, checks and times hybrid on a machine without a network.
kit: .venv/.base
	$(BIN)/python -m tools.kit $(ARGS)

# Runs that archive on stand-in cards, with only loopback. Needs micromamba, iproute2 and unshare.
kit-rehearsal: .venv/.dev
	HYBRID_TEST_KIT="$(CURDIR)/dist/hybrid-kit.tar.xz" $(BIN)/pytest -s tests/kit $(ARGS)

# A base for machines that reach no registry. Needs mmdebstrap and Buildah.
base-image:
	set -e; container=$$(buildah from scratch); tar=$$(mktemp --suffix=.tar); \
	trap 'rm -f $$tar; buildah rm $$container' EXIT; \
	mmdebstrap --variant=apt bookworm $$tar $(MIRROR); \
	buildah add $$container $$tar /; \
	buildah config --env PATH=/usr/sbin:/usr/bin:/sbin:/bin $$container; \
	buildah commit $$container localhost/hybrid-base

# After a change of the pinned engine.
engine-facts: .venv/.dev
	$(BIN)/python -m backends.engine.reading

# After a change to the certificate.
schema: .venv/.dev
	$(BIN)/python -c "import json; from hybrid.cert.record import Statement; print(json.dumps(Statement.model_json_schema(), indent=1))" > certs/certificate.schema.json

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "hybrid needs Python 3.11 or later: set PYTHON=")'
	$(PYTHON) -m venv .venv

# The converter imports little of torch, so compiling all its modules would only slow the engine's build.
PIP_convert := --no-compile
EXTRAS_base := .
EXTRAS_convert := .[convert]
EXTRAS_wheels := .[wheels]
EXTRAS_dev := .[convert,eval,wheels,dev]
.venv/.base .venv/.convert .venv/.wheels .venv/.dev: .venv/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet $(PIP_$*) --editable '$(EXTRAS_$*)'
	touch $@ .venv/.base $(if $(filter dev,$*),.venv/.convert .venv/.wheels)
