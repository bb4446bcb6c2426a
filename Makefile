# Needs only Python 3.11 or newer. Everything else goes into this folder.
UV := $(or $(shell command -v uv),.tools/bin/uv)
RUN := $(UV) run --locked --all-extras
DEMO_MODEL := services/steadfuse_services/demo/model

.PHONY: demo test test-slow test-install test-brokers test-stack bench lint docs demo-model demo-life

demo: | $(UV)
	UV_PROJECT_ENVIRONMENT=.venv-demo $(UV) run --locked --no-dev steadfuse demo

test: | $(UV)
	$(RUN) pytest -n 3 --dist loadfile -m "not slow"

test-slow: | $(UV)
	$(RUN) pytest -n 2 --dist loadfile -m slow

test-install: | $(UV)
	$(RUN) pytest tests/install --timeout 600

# Needs rabbitmq-server and nats-server on PATH, and skips the tests of one that is absent.
test-brokers: | $(UV)
	$(RUN) pytest tests/brokers

# Needs Docker with Compose 2, and root, which kills the containers' processes and makes their base image.
test-stack: | $(UV)
	$(RUN) pytest tests/stack --timeout 2400 --exitfirst

# About eight minutes, on Linux with nothing else running. PARTS="mqtt status" picks interfaces or features.
bench: | $(UV)
	$(RUN) python -m benchmarks.features $(PARTS)

lint: | $(UV)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports
	$(RUN) steadfuse topics | diff docs/topics.md - || { echo "docs/topics.md is out of date: run make docs"; exit 1; }

docs: | $(UV)
	$(RUN) steadfuse topics > docs/topics.md

demo-model: | $(UV)
	mkdir -p dist
	$(RUN) steadfuse simulate --out dist/pump.parquet
	$(RUN) steadfuse train dist/pump.parquet --reference load --config $(dir $(DEMO_MODEL))plant.toml --out $(DEMO_MODEL)

# Forty pumps are run to failure, twenty in each way.
demo-life: | $(UV)
	rm -rf dist/lives
	for wear in friction erosion; do for n in $$(seq 10 29); do \
		$(RUN) steadfuse simulate --wear $$wear --minutes $$((5 + n % 5 * (n % 5))) --seed $$n$${#wear} \
			--out dist/lives/$$wear/$$n.parquet || exit; done; done
	$(RUN) steadfuse prognosis cycles dist/lives/*/* --config $(dir $(DEMO_MODEL))plant.toml --class-by-folder --out dist/lives.csv
	$(RUN) steadfuse prognosis train dist/lives.csv --settings drive --cap 60 --steps 400 --out $(dir $(DEMO_MODEL))life

.tools/bin/uv:
	python3 -m venv .tools
	.tools/bin/pip install --quiet uv
