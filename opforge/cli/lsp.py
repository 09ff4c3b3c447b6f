"""`opforge lsp`: a language server for editors."""

import argparse
from importlib.util import find_spec

from opforge import OpforgeError
from opforge.cli.common import Commands, command
from opforge.runtime.choose import expected_target


def register(commands: Commands) -> None:
    parser = command(commands, "lsp", _lsp, "serve an editor, on stdin and stdout", specs=0)
    parser.add_argument("--target", help="what specs are checked for")
    parser.add_argument("--stdio", action="store_true", help="has no effect; some editors pass it")


def _lsp(arguments: argparse.Namespace) -> int:
    if not find_spec("pygls"):
        raise OpforgeError("the language server needs pygls; install opforge with its lsp extra")
    from opforge.cli.language_server import serve

    serve(expected_target(arguments.target, None))
    return 0
