"""Programs and packages that only some tests need. `make test` installs them where it can."""

import importlib
import os
import shlex
import shutil
import sys

import pytest


def missing(what):
    report = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    report(f"{what} is not installed; see scripts/programs.sh and the Makefile")


def need_program(name):
    """The program's path. Without it the test is skipped, or fails if CI=true."""
    return shutil.which(name) or missing(name)


def write_python_command(path, *arguments, variables=""):
    """A command that runs this Python with `arguments` before its own. `variables` are assignments for the shell."""
    path.write_text(f'#!/bin/sh\n{variables} exec {shlex.join([sys.executable, *arguments])} "$@"\n')
    path.chmod(0o755)


def need_module(name):
    """The imported module. Without it the test is skipped, or fails if CI=true."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        return missing(name)
