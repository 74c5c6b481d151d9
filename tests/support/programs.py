"""Programs and packages that only some tests need. `make test` installs them where it can."""

import importlib
import os
import shutil

import pytest


def missing(what):
    report = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    report(f"{what} is not installed; see scripts/programs.sh and the Makefile")


def need_program(name):
    """The program's path. Without it the test is skipped, or fails if CI=true."""
    return shutil.which(name) or missing(name)


def need_module(name):
    """The imported module. Without it the test is skipped, or fails if CI=true."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        return missing(name)
