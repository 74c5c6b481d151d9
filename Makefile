# Each target sets up all that it needs, inside .venv. docs/install.md lists the variables.
export PATH := $(CURDIR)/.venv/bin:$(PATH)

JOBS ?= 3

.PHONY: demo test test-quick lint clean

demo:
	scripts/environment.sh demo
	scripts/programs.sh redis-server
	scripts/demo.sh

test:
	scripts/environment.sh test
	scripts/programs.sh redis-server
	scripts/programs.sh --optional
	.venv/bin/python -m pytest -n $(JOBS) --dist worksteal $(TESTS)

test-quick:
	scripts/environment.sh test
	scripts/programs.sh redis-server
	.venv/bin/python -m pytest --quick --durations 5 -n 2 --dist worksteal $(TESTS)

lint:
	scripts/environment.sh test
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

clean:
	rm -rf .venv build dist *.egg-info
