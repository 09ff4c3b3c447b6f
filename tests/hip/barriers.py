"""Where barriers stand among LDS accesses, before and after a compiler schedules a module."""

import operator
import re
from collections import Counter
from typing import NamedTuple

# Shuffles use the crossbar and no memory. A load into LDS ends in `lds`.
_EVENTS = {
    "barrier": r"s_barrier\b",
    "read": r"ds_read",
    "write": r"ds_(?!read|bpermute|permute|swizzle|nop)[a-z]",
    "load": r"buffer_load\w*_lds_|buffer_load.* lds\b",
    "wait": r"s_waitcnt .*lgkmcnt\(0\)",
}
_EVENT = re.compile("|".join(f"(?P<{name}>{text})" for name, text in _EVENTS.items()), re.I)


class Graph(NamedTuple):
    """Node i is `events[i]`, or None if it only joins paths. `after[i]` may run next."""

    events: list
    after: list

    def reach(self, start, edges, stop):
        """The events on any path from `start`, as far as the first of `stop` on each."""
        seen, todo = set(), list(edges[start])
        while todo:
            if (node := todo.pop()) not in seen and self.events[node] not in stop:
                seen.add(node)
                todo += edges[node]
        return Counter(self.events[node] for node in seen)

    def barriers(self):
        """For each: the accesses since the last and until the next; and those left unfinished."""
        before = [[] for _ in self.events]
        for node, nodes in enumerate(self.after):
            for other in nodes:
                before[other].append(node)

        def accesses(*arguments):
            found = self.reach(*arguments)
            return found["read"], found["write"], found["load"]

        return sorted(
            (
                accesses(node, before, {"barrier"}) + accesses(node, self.after, {"barrier"}),
                sum(accesses(node, before, {"barrier", "wait"})[:2]),
            )
            for node, event in enumerate(self.events)
            if event == "barrier"
        )


def faults(dump, assembly):
    """An access that crosses a barrier is one more on its other side. Fewer may be: a compiler
    drops paths that cannot be taken. So each barrier must match one that had no fewer."""
    wanted = [sides for sides, _ in unscheduled(dump).barriers()]
    found, taken = scheduled(assembly).barriers(), {}

    def match(sides, tried):
        for at, other in enumerate(wanted):
            if at not in tried and all(map(operator.le, sides, other)):
                tried.add(at)
                if at not in taken or match(taken[at], tried):
                    taken[at] = sides
                    return True
        return False

    lost = [f"{len(wanted)} barriers became {len(found)}"] * (len(wanted) != len(found))
    moved = [f"moved, to between {sides}" for sides, _ in found if not match(sides, set())]
    return lost + moved + [f"no wait for {count} accesses" for _, count in found if count]


def _graph(blocks):
    """From each block's label, instructions and successors."""
    events, after, first, last = [], [], {}, []
    for label, lines, successors in blocks:
        first[label] = len(events)
        events += [None, *(found.lastgroup for found in map(_EVENT.match, lines) if found)]
        after += [[node + 1] for node in range(len(after), len(events))]
        last.append((len(events) - 1, successors))
    for node, successors in last:
        after[node] = [first[label] for label in successors]
    return Graph(events, after)


def unscheduled(dump):
    """From what LLVM prints with `DUMP`: the order of the source."""
    blocks = []
    for name, function in enumerate(dump.split("# Machine code for function")[1:]):
        parts = re.split(r"^(?:\d+B\t)?bb\.(\d+)\b.*:$", function, flags=re.M)
        for label, text in zip(parts[1::2], parts[2::2], strict=True):
            said = re.search(r"successors: ([^;\n]*)", text)
            successors = [
                (name, each) for each in re.findall(r"%bb\.(\d+)", said[1] if said else "")
            ]
            lines = re.findall(r"\b(?:DS_|S_BARRIER|BUFFER_LOAD)\w*", text)
            blocks.append(((name, label), lines, successors))
    return _graph(blocks)


DUMP = ("-mllvm", "-print-before=machine-scheduler")


def scheduled(assembly):
    """From labels and instructions, one to a line."""
    blocks = [(0, [], [])]
    for at, line in enumerate(re.sub(";.*", "", assembly).splitlines(), 1):
        word, *operands = line.split() or [""]
        _, lines, successors = blocks[-1]
        assert not word.startswith("s_setpc") or "s[30:31]" in line, "a branch too far to follow"
        if word.endswith(":"):
            successors.append(word[:-1])
            blocks.append((word[:-1], [], []))
        elif word.startswith(("s_branch", "s_cbranch", "s_endpgm", "s_setpc")):
            successors += operands[: "branch" in word] + [at] * word.startswith("s_cbranch")
            blocks.append((at, [], []))
        else:
            lines.append(line.strip())
    return _graph(blocks)
