import pytest

import opforge
from opforge.cli import main
from opforge.runtime import bundles


@pytest.fixture(autouse=True)
def no_bundle_outlives_a_test():
    yield
    opforge.use_bundle()
    bundles._named.cache_clear()


@pytest.fixture
def build(capsys, tmp_path):
    """Runs `opforge build` into `build.folder`, and gives its status, output and errors."""

    def run(words):
        status = main(["build", *words.split(), "-o", str(run.folder)])
        return status, *capsys.readouterr()

    run.folder = tmp_path / "bundle"
    return run
