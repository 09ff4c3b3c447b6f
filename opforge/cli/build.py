"""`opforge build`: an op's source and binaries, or a bundle of many. `opforge bundle` lists one."""

import argparse
import dataclasses
import re
import shlex
import sys
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from rich import box
from rich.progress import track
from rich.table import Table as Listing

from opforge import Table, load
from opforge.bundle import builder, selection
from opforge.bundle.usage import CALLS, Shape, Usage
from opforge.cli import flags
from opforge.cli.common import (
    Commands,
    add_schedule,
    chosen_op,
    command,
    complain,
    console,
    say,
    setting,
)
from opforge.dsl.loader import standard_specs
from opforge.errors import BundleError, OpforgeError
from opforge.lowering.targets import DEFAULT_TARGET, TARGETS
from opforge.runtime import bundle_file
from opforge.runtime.bundle_file import Bundle, Stored, is_bundle, open_bundle, prepare
from opforge.runtime.calls import outdated
from opforge.runtime.program_json import Json

T = TypeVar("T")
_MOST_TABLES = 10**5


def register(commands: Commands) -> None:
    summary = "write an op's source and binaries, or a bundle of many variants"
    build = command(commands, "build", _build, summary, specs=0)
    build.set_defaults(parser=build)
    add = build.add_argument
    add("specs", nargs="*", metavar="SPEC", help="a .op file, or a name such as std.adam")
    add("-o", "--output", type=flags.path, required=True, metavar="DIR")
    add("--op", metavar="NAME", help="needed if the file has several ops, except for a bundle")
    add("--set", action="append", default=[], type=setting, metavar="AXIS=VALUE[,VALUE...]")
    add("--target", action="append", default=[], metavar="T,...", help=f"of {', '.join(TARGETS)}")
    add_schedule(build)
    add = build.add_argument_group(
        "bundles", "Any of these, several specs or a list with commas makes DIR a bundle."
    ).add_argument
    add("--bundle", action="store_true", help="even for one variant")
    add("--all", action="store_true", help="every value of each axis that --set leaves out")
    add("--vary", action="extend", type=_words, metavar="AXIS,...", help="every value of these")
    add(
        "--tables",
        action="append",
        type=_tables,
        metavar="[COUNTx]ROWSxDIM[:NAME=VALUE...],...",
        help="a table group, with keywords of opforge.Table (32x1Mx128)",
    )
    add(
        "--id-type",
        action="extend",
        type=_id_types,
        metavar="IDS[:OFFSETS],...",
        help="(int64,int32)",
    )
    add("--calls", action="extend", type=_calls, metavar="CALL,...", help=f"({','.join(CALLS)})")
    add("--batch", type=flags.size, help=f"for the manifest's launches ({Usage.batch})")
    add("--bag", type=flags.size, help=f"likewise ({Usage.bag})")
    add(
        "--shape",
        action="append",
        type=_shape,
        metavar="MxNxK[xG]",
        help="of a GEMM, or MxN of a quantizer; M may be a range, as in 1..512 (all 4096)",
    )
    add("--tuning", type=flags.path, metavar="FILE", help="the tuning file that the program loads")
    add("--emulate", action="store_true", help="for the CPU emulator, not for a GPU")
    add("--dry-run", action="store_true", help="only count the variants and modules")
    add("-j", "--jobs", type=flags.size, help="compilers at a time (one for each core)")
    add("--max-variants", type=flags.size, metavar="N", help=f"({selection.MOST_VARIANTS})")
    add("--max-module-bytes", type=flags.size, metavar="N", help=f"({builder.MOST_BYTES})")
    show = command(commands, "bundle", _show, "check a bundle's files, and list them", specs=0)
    show.set_defaults(parser=build)
    show.add_argument("folder", type=flags.path, metavar="DIR")
    show.add_argument(
        "--upgrade", action="store_true", help="run its build commands again, for this release"
    )


def _build(arguments: argparse.Namespace) -> int:
    if not (arguments.specs or arguments.all):
        arguments.parser.error("name a SPEC, or give --all for every standard one")
    plain = ("action", "parser", "argv", "specs", "output", "op", "set", "target", "schedule")
    given = [*(("--target", text) for text in arguments.target), *arguments.set]
    several = len(arguments.specs) > 1 or any("," in text for _, text in given)
    asked = any(value for name, value in vars(arguments).items() if name not in plain)
    if several or asked or is_bundle(arguments.output):
        _bundle(arguments, shlex.join(["opforge", *arguments.argv]))
        return 0
    for name, text in given:
        if text != (last := dict(given)[name]):
            say(f"note: {name} is {last}; `{text},{last}` builds both", "dim", stderr=True)
    (arguments.spec,), arguments.target = arguments.specs, dict(given).get("--target")
    for path in chosen_op(arguments, emulate=True).build(arguments.output):
        say(f"{path} ({path.stat().st_size:,} bytes)")
    return 0


def _bundle(arguments: argparse.Namespace, line: str) -> None:
    start = time.perf_counter()
    targets = list(filter(None, _words(",".join(arguments.target)))) or [DEFAULT_TARGET.name]
    specs = [
        load(name, target=target, emulate=True, tuning=arguments.tuning)
        for target in targets
        for name in dict.fromkeys(arguments.specs or standard_specs())
    ]
    values: dict[str, Any] = dict.fromkeys(arguments.vary or ())
    for axis, _ in arguments.set:
        values[axis] = _words(",".join(text for name, text in arguments.set if name == axis))
    wanted = selection.families(specs, arguments.op, values, arguments.all)
    chosen = selection.select(wanted, arguments.max_variants or selection.MOST_VARIANTS)
    chosen = selection.pinned(chosen, dict(arguments.schedule))
    refused = f"; the rules refuse {chosen.refused:,} other combinations" * bool(chosen.refused)
    each = f"{', '.join(targets[:-1])} and {targets[-1]} together" if targets[1:] else targets[0]
    say(f"{len(chosen.ops):,} variant(s) for {each}{refused}", "bold")
    usage = _usage(arguments)
    usage.check_fits(chosen.ops)
    ops = _tracked(chosen.ops, "planning", len(chosen.ops))
    contents = builder.plan_contents(ops, usage, arguments.emulate)
    modules = contents.modules
    say(f"{len(modules):,} distinct module(s) in {len(contents.programs):,} program(s)")
    if arguments.dry_run:
        return
    prepare(arguments.output)
    built = list(_tracked(builder.compiled(modules, arguments.jobs), "compiling", len(modules)))
    builder.check_sizes(built, arguments.max_module_bytes or builder.MOST_BYTES)
    _list(bundle_file.add(arguments.output, built, contents.programs, line))
    cached = sum(module.binary.cached for module in built)
    took = f"{time.perf_counter() - start:.1f} s, with {cached:,} module(s) from the kernel cache"
    say(f"added to the bundle {arguments.output} in {took}", "green")


def _usage(arguments: argparse.Namespace) -> Usage:
    given = {
        "groups": arguments.tables,
        "id_types": arguments.id_type,
        "calls": arguments.calls,
        "batch": arguments.batch,
        "bag": arguments.bag,
        "shapes": arguments.shape,
    }
    return Usage(**{name: value for name, value in given.items() if value})


def _show(arguments: argparse.Namespace) -> int:
    bundle = open_bundle(arguments.folder)
    if arguments.upgrade:
        return _upgrade(bundle, arguments.parser)
    _list(bundle.modules)
    for line in bundle.commands:
        say(f"built by: {line}")
    cure = f"`opforge bundle {bundle.path} --upgrade`"
    say(f"{len(bundle.current.programs):,} program(s)")
    if bundle.earlier:
        say(
            f"{len(bundle.earlier.modules):,} module(s) have format 1, and only the release that "
            "built them runs them" + f"; {cure} builds them for this one" * bundle.needs_upgrade,
            "yellow",
        )
    for reason, count in Counter(map(outdated, _lost(bundle))).items():
        say(f"{count:,} program(s) are not run: {reason}; {cure} builds them again", "yellow")
    say(f"{arguments.folder}: every file matches its checksum", "green")
    return 0


def _upgrade(bundle: Bundle, parser: argparse.ArgumentParser) -> int:
    """A command that fails does not stop the others."""
    failed = []
    for line in bundle.commands:
        say(line, "bold")
        try:
            _bundle(_stored_command(line, parser, bundle.path), line)
        except OpforgeError as error:
            complain(error)
            failed.append(line)
    if not bundle.commands:
        say(f"{bundle.path} holds no build commands")
    if recorded := _recorded(open_bundle(bundle.path)):
        say(
            f"No command builds these, since they were recorded. Run their job once more with "
            f"OPFORGE_RECORD={bundle.path}, and with compiling on:\n  " + "\n  ".join(recorded),
            "yellow",
        )
    if failed:
        raise BundleError(
            f"{len(failed)} of {len(bundle.commands)} command(s) could not be run again; the "
            "rest were. Mend the cause and upgrade again, or build these yourself:\n  "
            + "\n  ".join(failed)
        )
    return 0


def _stored_command(line: str, parser: argparse.ArgumentParser, folder: Path) -> argparse.Namespace:
    """It is read as flags of `opforge build`, whose output is `folder`, wherever that was then."""
    try:
        program, verb, *words = shlex.split(line)
        if (program, verb) != ("opforge", "build"):
            raise ValueError(line)
        arguments = parser.parse_args(words)
    except (ValueError, SystemExit):
        raise BundleError("this release's `opforge build` does not take that command") from None
    files = [name for name in arguments.specs if name not in standard_specs()]
    for name in filter(None, (*files, arguments.tuning)):
        if not flags.path(str(name)).exists():
            raise BundleError(
                f"it reads {name}, which is gone. Put it back, or upgrade from the folder in which "
                "the command was run"
            )
    arguments.output = folder
    return arguments


def _lost(bundle: Bundle) -> list[Stored]:
    """The programs that this release does not run, if none has taken their place."""
    programs = bundle.current.programs
    run = {(p.platform, p.op, p.form) for p in programs if not outdated(p)}
    return [p for p in programs if (p.platform, p.op, p.form) not in run]


def _recorded(bundle: Bundle) -> list[str]:
    """What a recording added, and this release does not run."""
    modules = bundle.earlier.modules.values() if bundle.earlier else ()
    names = [f"{m['name']} for {m['platform']}" for m in modules if not m["variants"]]
    programs = [stored for stored in _lost(bundle) if stored.recorded]
    return list(dict.fromkeys([*names, *(f"{p.name} for {p.platform}" for p in programs)]))


def _list(modules: Sequence[Json]) -> None:
    listing = Listing(box=box.SIMPLE_HEAD, show_footer=True, pad_edge=False)
    listing.add_column("module", f"{len(modules):,} in all", overflow="fold")
    listing.add_column("variants", justify="right")
    listing.add_column("bytes", f"{sum(m['binary']['bytes'] for m in modules):,}", justify="right")
    listing.add_column("seconds", f"{sum(m['seconds'] or 0 for m in modules):.2f}", justify="right")
    for module in sorted(modules, key=lambda module: module["binary"]["file"]):
        binary, seconds = module["binary"], module["seconds"]
        compiling = "-" if seconds is None else f"{seconds:.2f}"
        users = str(len(module["variants"]) or "-")
        listing.add_row(binary["file"], users, f"{binary['bytes']:,}", compiling)
    out = console()
    out.width = out.width if sys.stdout.isatty() else 200  # A pipe gets each name whole.
    out.print(listing, soft_wrap=False)


def _tracked(items: Iterable[T], doing: str, total: int) -> Iterable[T]:
    """A bar on a terminal. A log gets a line every ten seconds."""
    errors = console(stderr=True)
    if errors.is_terminal:
        yield from track(items, doing, total, console=errors, transient=True)
        return
    said = time.monotonic()
    for done, item in enumerate(items, 1):
        if time.monotonic() > said + 10:
            say(f"{doing}: {done:,} of {total:,}", stderr=True)
            said = time.monotonic()
        yield item


def _words(text: str) -> list[str]:
    return list(dict.fromkeys(word.strip() for word in text.split(",")))


def _calls(text: str) -> list[str]:
    if not set(calls := _words(text)) <= set(CALLS):
        raise argparse.ArgumentTypeError(f"{text!r} is not among {', '.join(CALLS)}")
    return calls


def _id_types(text: str) -> list[tuple[str, str]]:
    pairs = []
    for word in _words(text):
        if not (found := re.fullmatch(r"(int32|int64)(?::(int32|int64))?", word)):
            raise argparse.ArgumentTypeError(f"{word!r} is not int32, int64 or IDS:OFFSETS")
        pairs.append((found[1], found[2] or found[1]))
    return pairs


def _shape(text: str) -> Shape:
    ends = [list(map(flags.size, part.split("..", 1))) for part in re.split("[,xX]", text)]
    if not 2 <= len(ends) <= 4 or any(not end[0] <= end[-1] < 2**31 for end in ends):
        raise argparse.ArgumentTypeError(f"{text!r} is not MxN, MxNxK or MxNxKxG")
    return tuple(range(end[0], end[-1] + 1) for end in ends)


def _tables(text: str) -> list[Table]:
    keywords = [f.name for f in dataclasses.fields(Table) if f.kw_only and f.name != "init"]
    tables = []
    for part in text.split(","):
        shape, *options = part.split(":")
        numbers = flags.sizes(shape)
        if len(numbers) not in (2, 3) or (len(numbers) == 3 and numbers[0] > _MOST_TABLES):
            raise argparse.ArgumentTypeError(f"{shape!r} is not ROWSxDIM or COUNTxROWSxDIM")
        named = {name: _literal(value) for name, value in map(setting, options)}
        if unknown := [name for name in named if name not in keywords]:
            raise argparse.ArgumentTypeError(
                f"a table has no {unknown[0]}; it has {', '.join(keywords)}"
            )
        count, rows, dim = [1, *numbers][-3:]
        tables += [Table(rows, dim, **named)] * count
    return tables


def _literal(text: str) -> Any:
    with suppress(ValueError):
        return int(text)
    return {"true": True, "false": False}.get(text.lower(), text)
