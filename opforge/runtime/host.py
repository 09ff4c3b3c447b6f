"""How much host memory this process can still take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# A control group's limit, its use, and the part of that which the kernel can take back.
_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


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
                limit, used, idle = _FILES[controller]
                group = Path(name.lstrip("/"))
                for folder in (
                    root / "sys/fs/cgroup" / controller / g for g in (group, *group.parents)
                ):
                    with suppress(OSError, KeyError, ValueError):  # No limit reads as "max".
                        free = int((folder / limit).read_text()) - int((folder / used).read_text())
                        yield max(0, free + _counters(folder / "memory.stat")[idle])


def _counters(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
