"""The Language Server Protocol, by pygls. It reads what the editor holds, saved or not."""

import asyncio
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from lsprotocol import types as lsp
from pygls.lsp.server import LanguageServer

from opforge import Diagnostic, SpecError, __version__
from opforge.dsl import syntax
from opforge.dsl.diagnostics import Problem, Report
from opforge.dsl.formatting import formatted
from opforge.dsl.lexer import Lexeme
from opforge.dsl.loader import File, file_from_text
from opforge.dsl.navigation import Meaning, meaning_of, token_at
from opforge.dsl.source import from_text
from opforge.inspection.checking import check_spec
from opforge.lowering.targets import Target

_PAUSE = 0.15  # Seconds without typing, after which a spec is checked.
_SEVERITIES = {"error": lsp.DiagnosticSeverity.Error, "warning": lsp.DiagnosticSeverity.Warning}
_WORD = re.compile(r"\w+'?|.?")


@dataclass(frozen=True)
class _Buffer:
    uri: str
    path: str
    version: int | None
    source: str

    @property
    def lines(self) -> list[str]:
        """As the protocol counts them. A byte-order mark becomes a space of the same size."""
        return re.split("\r\n|\r|\n", self.source.replace("\ufeff", "\u200b"))

    @property
    def text(self) -> str:
        return "\n".join(self.lines)


class _Server(LanguageServer):
    def __init__(self, target: Target):
        # pygls would apply a change to the wrong line after a form feed, so none is partial.
        super().__init__("opforge", __version__, lsp.TextDocumentSyncKind.Full)
        self.target = target
        self.stale: set[str] = set()
        self.edits = 0

    def buffers(self) -> dict[str, _Buffer]:
        documents = self.workspace.text_documents.values()
        return {d.uri: _Buffer(d.uri, d.path, d.version, d.source) for d in documents}

    def load(self, buffer: _Buffer, report: Report) -> File:
        unsaved = {os.path.realpath(each.path): each.text for each in self.buffers().values()}
        return file_from_text(buffer.text, buffer.path, report, unsaved)

    def span(self, lines: Sequence[str], line: int, column: int) -> lsp.Range:
        """Of the word or the character at a place, in the units that the editor counts."""
        word = _WORD.match(lines[line - 1], column - 1)
        assert word
        start, end = (lsp.Position(line - 1, at) for at in word.span())
        return self.workspace.position_codec.range_to_client_units(lines, lsp.Range(start, end))

    def publish(self, buffer: _Buffer) -> None:
        findings = check_spec(partial(self.load, buffer), self.target, None, {})
        found = [self._diagnostic(buffer, findings.file, each) for each in findings.diagnostics]
        parameters = lsp.PublishDiagnosticsParams(buffer.uri, found, buffer.version)
        self.text_document_publish_diagnostics(parameters)

    def _diagnostic(self, buffer: _Buffer, file: File | None, found: Diagnostic) -> lsp.Diagnostic:
        """One of another file is shown at the import that leads there."""
        line, column = found.line, found.column
        message = found.message + (f"\nfix: {found.fix}" if found.fix else "")
        if found.file != buffer.path:
            message = f"{found.file}:{line}:{column}: {message}"
            line, column = next(_imports_of(file, found.file), (1, 1)) if file else (1, 1)
        span = self.span(buffer.lines, line, column)
        return lsp.Diagnostic(span, message, _SEVERITIES[found.severity], source="opforge")

    def meaning_at(self, uri: str, at: lsp.Position) -> tuple[Lexeme, Meaning] | None:
        if (buffer := self.buffers().get(uri)) is None:
            return None
        try:
            file = self.load(buffer, Report())
        except (Problem, SpecError):
            return None
        place = self.workspace.position_codec.position_from_client_units(buffer.lines, at)
        token = token_at(file, place.line + 1, place.character + 1)
        return (token, meaning) if token and (meaning := meaning_of(file, token)) else None


def _imports_of(file: File, name: str) -> Iterator[tuple[int, int]]:
    for statement in file.statements:
        if isinstance(statement, syntax.Import):
            other = file.imports.get(statement.path)  # None if it cannot be read.
            if not other or any(each.text.name == name for each in other.with_imports()):
                yield statement.loc.line, statement.loc.column


async def _changed(server: _Server, params: Any) -> None:
    """Any other buffer with an import may depend on this one."""
    uri = params.text_document.uri
    server.stale |= {uri, *(b.uri for b in server.buffers().values() if "import" in b.source)}
    server.edits = latest = server.edits + 1
    await asyncio.sleep(_PAUSE)
    while server.stale and server.edits == latest:
        stale = uri if uri in server.stale else min(server.stale)
        server.stale.remove(stale)
        if buffer := server.buffers().get(stale):
            server.publish(buffer)
        else:
            server.text_document_publish_diagnostics(lsp.PublishDiagnosticsParams(stale, []))
        await asyncio.sleep(0)


def _hover(server: _Server, params: lsp.HoverParams) -> lsp.Hover | None:
    if (found := server.meaning_at(params.text_document.uri, params.position)) is None:
        return None
    token, meaning = found
    fence = "```" + max(re.findall("`+", meaning.signature), default="")
    text = f"{fence}op\n{meaning.signature}\n{fence}\n{meaning.note}".rstrip()
    span = server.span(
        server.buffers()[params.text_document.uri].lines, token.loc.line, token.loc.column
    )
    return lsp.Hover(lsp.MarkupContent(lsp.MarkupKind.Markdown, text), span)


def _definition(server: _Server, params: lsp.DefinitionParams) -> lsp.Location | None:
    found = server.meaning_at(params.text_document.uri, params.position)
    if found is None or found[1].home is None:
        return None
    file, loc = found[1].home
    uris = {os.path.realpath(buffer.path): buffer.uri for buffer in server.buffers().values()}
    uri = uris.get(os.path.realpath(file.path)) or file.path.absolute().as_uri()
    return lsp.Location(uri, server.span(file.text.lines, loc.line, loc.column))


def _format(server: _Server, params: lsp.DocumentFormattingParams) -> list[lsp.TextEdit] | None:
    """A spec that does not parse is left alone: its diagnostics say why."""
    if (buffer := server.buffers().get(params.text_document.uri)) is None:
        return None
    try:
        text = formatted(from_text(buffer.source, buffer.path))
    except (Problem, SpecError):
        return None
    text = text.replace("\n", "\r\n" if "\r\n" in buffer.source else "\n")
    end = server.span(buffer.lines, len(buffer.lines), len(buffer.lines[-1]) + 1).end
    return [] if text == buffer.source else [lsp.TextEdit(lsp.Range(lsp.Position(0, 0), end), text)]


def serve(target: Target) -> None:
    server = _Server(target)
    server.feature(lsp.TEXT_DOCUMENT_HOVER)(_hover)
    server.feature(lsp.TEXT_DOCUMENT_DEFINITION)(_definition)
    server.feature(lsp.TEXT_DOCUMENT_FORMATTING)(_format)
    for event in ("didOpen", "didChange", "didSave", "didClose"):
        server.feature(f"textDocument/{event}")(_changed)
    server.start_io()
