"""How much host memory this process can still take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# A control group's limit, its use, and the prefix of its counters.
_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
# The kernel can take both back. A checkpoint that was loaded is active, having been read twice.
_PAGE_CACHE = ("active_file", "inactive_file")


def available_bytes(root: Path = Path("/")) -> int | None:
    """The least of what the machine and each enclosing control group allow; None if unknown."""
    room = list(_room_in_groups(root))
    with suppress(OSError, KeyError, ValueError):
        room.append(1024 * _counters(root / "proc/meminfo")["MemAvailable:"])
    return min(room, default=None)


def _room_in_groups(root: Path) -> Iterator[int]:
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, name = line.split(":", 2)
            if controller in _FILES:
                limit, used, prefix = _FILES[controller]
                group = Path(name.lstrip("/"))
                for folder in (
                    root / "sys/fs/cgroup" / controller / g for g in (group, *group.parents)
                ):
                    with suppress(OSError, KeyError, ValueError):  # No limit reads as "max".
                        free = int((folder / limit).read_text()) - int((folder / used).read_text())
                        counters = _counters(folder / "memory.stat")
                        yield max(0, free + sum(counters[prefix + kind] for kind in _PAGE_CACHE))


def _counters(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
