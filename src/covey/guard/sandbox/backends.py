"""The ways to confine a command, best first. Each says which protections it lacks."""

import os
import socket
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from covey.guard.sandbox.layout import Layout
from covey.guard.sandbox.settings import GAPS, BackendName, Gap
from covey.guard.sandbox.system import DEVICES

_SHARED_MEMORY = Path("/dev/shm")


class Backend(Protocol):
    @property
    def name(self) -> BackendName: ...

    @property
    def gaps(self) -> Sequence[Gap]:
        """The missing protections. `protected`: it cannot protect paths in a writable folder."""

    def __hash__(self) -> int: ...

    def wrapper(self, layout: Layout) -> list[str]:
        """The command that `confine.py` is appended to."""

    def plan(self, layout: Layout) -> dict[str, Any]:
        """What is left for `confine.py` to do."""


def _internet() -> list[int]:
    return [socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK]


@dataclass(frozen=True)
class Bubblewrap:
    program: str
    filtered: bool
    """Whether there is a seccomp program for this processor."""
    name: BackendName = "bubblewrap"
    gaps: Sequence[Gap] = ()

    def wrapper(self, layout: Layout) -> list[str]:
        words = [self.program, "--unshare-all", "--as-pid-1", "--die-with-parent"]
        words += ["--cap-drop", "ALL"]
        words += ["--share-net"] * layout.network
        # Needed where `confine.py` cannot block user namespaces. Requires bubblewrap 0.8.
        words += ["--unshare-user", "--disable-userns"] * (not self.filtered)
        words += ["--proc", "/proc", "--dev", "/dev"]
        words += ["--bind", str(layout.scratch / "shm"), str(_SHARED_MEMORY)]
        words += ["--bind", str(layout.scratch / "tmp"), "/tmp"]
        for each in layout.readable:
            merged = each.parent == Path("/") and each.is_symlink()  # As /bin is with /usr/bin.
            words += ["--symlink" if merged else "--ro-bind", str(each.resolve()), str(each)]
        for path in map(str, layout.writable):
            words += ["--bind", path, path]
        for path, kind, _ in layout.mounts:
            words += {
                "pinned": ["--bind", path, path],
                "read_only": ["--ro-bind", path, path],
                "empty": ["--tmpfs", path, "--remount-ro", path],
                "closed": ["--ro-bind", os.devnull, path],  # Devices do not open on such a mount.
            }[kind]
        return [*words, "--remount-ro", "/dev", "--remount-ro", "/", "--"]

    def plan(self, layout: Layout) -> dict[str, Any]:
        # On the host's network, a Unix socket would reach services such as its desktop.
        families = _internet() + [socket.AF_UNIX] * (not layout.network)
        return {"mounts": layout.mounts, "families": families}


@dataclass(frozen=True)
class Landlock:
    abi: int
    namespaces: bool
    """Whether this system lets a process have its own mounts, network and process numbers."""
    name: BackendName = "landlock"

    @property
    def gaps(self) -> Sequence[Gap]:
        lacks: dict[Gap, bool] = {
            "outside": self.abi < 3,  # Any file can be truncated.
            "protected": True,
            "metadata": True,
            "processes": self.abi < 6,
        }
        return [gap for gap, lacking in lacks.items() if lacking and not self.namespaces]

    def wrapper(self, layout: Layout) -> list[str]:
        return []

    def plan(self, layout: Layout) -> dict[str, Any]:
        writable = {str(path): str(path) for path in layout.writable}
        in_the_way = any(_SHARED_MEMORY in Path(each).parents for each in writable)
        if self.namespaces and _SHARED_MEMORY.is_dir() and not in_the_way:
            writable[str(_SHARED_MEMORY)] = str(layout.scratch / "shm")
        return {
            "landlock": True,
            "unshare": self.namespaces,
            "network": layout.network,
            "readable": [*map(str, layout.readable)],
            "devices": DEVICES,
            "writable": writable,
            "mounts": layout.mounts if self.namespaces else (),
            # No Unix sockets: Landlock would let them connect to any path.
            "families": _internet() if layout.network or self.namespaces else [],
        }


@dataclass(frozen=True)
class Seatbelt:
    program: str = "/usr/bin/sandbox-exec"
    name: BackendName = "seatbelt"
    gaps: Sequence[Gap] = ("processes",)

    def wrapper(self, layout: Layout) -> list[str]:
        """Paths go in as parameters, so that none can be read as part of the profile."""
        parameters: list[str] = []

        def rule(operations: str, match: str, paths: Sequence[str | Path]) -> str:
            first = len(parameters)
            parameters.extend(f"-DP{first + n}={path}" for n, path in enumerate(paths))
            filters = (f'({match} (param "P{n}"))' for n in range(first, len(parameters)))
            return f"({operations} {' '.join(filters)})" if paths else ""

        def of_kind(*kinds: str) -> list[str]:
            return [mount.path for mount in layout.mounts if mount.kind in kinds]

        profile = [  # Of the rules that match, the last decides.
            "(version 1) (deny default)",
            "(allow process-fork process-exec sysctl-read file-read-metadata ipc-posix-sem)",
            "(allow signal process-info* (target same-sandbox))",
            '(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo"))',
            '(allow file-read* (literal "/") (subpath "/dev/fd"))',
            rule("allow file-read*", "subpath", layout.readable),
            rule("allow file-read* file-write-data", "literal", DEVICES),
            rule("allow file-read* file-write*", "subpath", layout.writable),
            rule("deny file-write-unlink", "literal", [*layout.writable, *of_kind("pinned")]),
            rule("deny file-write*", "subpath", [*of_kind("read_only"), *layout.absent]),
            rule("deny file-read-data file-write*", "subpath", of_kind("empty", "closed")),
            _SEATBELT_NETWORK * layout.network,
        ]
        return [self.program, *parameters, "-p", "\n".join(filter(None, profile))]

    def plan(self, layout: Layout) -> dict[str, Any]:
        return {}


_SEATBELT_NETWORK = """\
(allow system-socket)
(allow network* (local ip) (remote ip))
(allow network-outbound (literal "/private/var/run/mDNSResponder"))
(allow mach-lookup (global-name "com.apple.trustd.agent" "com.apple.SystemConfiguration.configd"))
"""


@dataclass(frozen=True)
class Unconfined:
    name: BackendName = "none"
    gaps: Sequence[Gap] = tuple(gap for gap in GAPS if gap != "metadata")

    def wrapper(self, layout: Layout) -> list[str]:
        return []

    def plan(self, layout: Layout) -> dict[str, Any]:
        return {}


def candidates(bubblewrap: str | None) -> Iterator[Backend]:
    """The backends that may work on this system. Only a test command can confirm it."""
    if sys.platform == "darwin":
        yield Seatbelt()
    elif sys.platform == "linux":
        from covey.guard.sandbox.confine import ARCHITECTURES, landlock_abi

        filtered = os.uname().machine in ARCHITECTURES
        if bubblewrap:
            yield Bubblewrap(bubblewrap, filtered)
        if (abi := landlock_abi()) and filtered:
            yield Landlock(abi, namespaces=True)
            yield Landlock(abi, namespaces=False)
