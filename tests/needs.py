"""Optional packages and programs. A test that lacks one is skipped, but fails in CI."""

import importlib
import os
import shutil
from importlib.util import find_spec

import pytest


def need_that(present, what):
    if not present:
        if os.environ.get("CI"):
            pytest.fail(f"needs {what}", pytrace=False)
        pytest.skip(f"needs {what}", allow_module_level=True)


def need_installed(package):
    """Does not import it, which for some takes seconds."""
    need_that(find_spec(package), f"the package {package}")


def need(module):
    need_installed(module.partition(".")[0])
    return importlib.import_module(module)


def need_program(*names):
    """The path of the first of these that is on PATH."""
    path = next(filter(None, map(shutil.which, names)), None)
    need_that(path, f"the program {' or '.join(names)}")
    return path
