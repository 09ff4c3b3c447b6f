import pytest

from opforge.cli import main

# Line numbers matter. Its kernel is among the quickest to compile.
SPEC = """\
fn squash(x) = x / (1 + abs(x))
quantizer squeeze(gain = 2) {
  variant kind in {plain, soft}
  variant out in {e4m3, e5m2}
  on hip prefer kind == soft because "<b>it</b> [bold red]is[/] quicker </script>"
  require kind == soft or out == e4m3 because "plain needs the precision"
  input x[m, n]: f32
  output q[m, n]: out
  output s[m]: f32
  v[m, n] = if kind == soft then squash(x[m, n]) else x[m, n] * gain
  s[m] = (max(n: abs(v[m, n]))  # <img src=x onerror="document.title='run'"> */ \\
          / largest(out))
  q[m, n] = v[m, n] / s[m]
}
"""


@pytest.fixture(scope="session")
def spec(tmp_path_factory):
    path = tmp_path_factory.mktemp("specs") / "my <i>[red].op"
    path.write_text(SPEC)
    return path


@pytest.fixture
def cli(capsys):
    return lambda *arguments: (main(list(map(str, arguments))), *capsys.readouterr())
