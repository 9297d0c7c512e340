"""The last step before a command starts: drops privileges, and then execs the command.

This is a script, and imports nothing of covey's. Under bubblewrap and Seatbelt it runs inside their
confinement. For Landlock it builds the confinement itself.
"""

import contextlib
import ctypes
import errno
import json
import os
import re
import select
import signal
import socket
import struct
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

Plan = dict[str, Any]
libc = ctypes.CDLL(None, use_errno=True)

CLONE_NEWNS, CLONE_NEWIPC, CLONE_NEWUSER = 0x20000, 0x8000000, 0x10000000
CLONE_NEWPID, CLONE_NEWNET = 0x20000000, 0x40000000
MS_RDONLY, MS_NOSUID_NODEV_NOEXEC, MS_BIND, MS_REC, MS_PRIVATE = 1, 14, 0x1000, 0x4000, 0x40000
MOUNT_ATTR_RDONLY, MOUNT_ATTR_NODEV, AT_FDCWD, AT_RECURSIVE = 1, 4, -100, 0x8000
PR_SET_PDEATHSIG, PR_SET_DUMPABLE, PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS = 1, 4, 22, 38
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
# These have one number on every architecture.
IO_URING_SETUP, CLONE3, MOUNT_SETATTR = 425, 435, 442
LANDLOCK_CREATE_RULESET, LANDLOCK_ADD_RULE, LANDLOCK_RESTRICT_SELF = 444, 445, 446

EXECUTE, WRITE_FILE, READ_FILE, READ_DIR = 1, 2, 4, 8
MAKE_CHAR, MAKE_BLOCK, TRUNCATE, IOCTL_DEV = 1 << 6, 1 << 11, 1 << 14, 1 << 15
FILE_RIGHTS = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE | IOCTL_DEV
RIGHTS_BY_ABI = {1: 13, 2: 14, 3: 15, 4: 15}
SCOPE_SOCKETS_AND_SIGNALS = 3

# The audit code, socket, socketpair, the calls that reach the kernel's store of credentials, and
# clone and unshare.
ARCHITECTURES = {
    "x86_64": (0xC000003E, 41, 53, (248, 249, 250), (56, 272)),
    "aarch64": (0xC00000B7, 198, 199, (217, 218, 219), (220, 97)),
}
RECHECK_MILLISECONDS = 50


def confine(plan: Plan) -> None:
    import resource

    if plan["unshare"]:
        _enter_namespaces(plan)
    if plan["mounts"]:
        _require_mounted(plan["mounts"])
    os.chdir(plan["workspace"])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # It is lower already, or the system has no such limit.
        resource.setrlimit(resource.RLIMIT_DATA, (plan["memory"], plan["memory"]))
    if plan["families"] is not None:
        _drop_privileges()
        if plan["landlock"]:
            _landlock(plan)
        if os.uname().machine in ARCHITECTURES:
            _filter_calls(plan["families"])
    if os.getpid() == 1:  # PID 1 ignores most signals, and has to reap orphans.
        _continue_in_child(partial(_guard_mounts, plan))
    for each in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and so would the command.
        signal.signal(each, signal.SIG_DFL)
    os.write(plan["ready"], b"!")
    os.close(plan["ready"])
    os.execve(plan["program"][0], plan["program"], plan["env"])


def landlock_abi() -> int:
    return max(int(libc.syscall(LANDLOCK_CREATE_RULESET, None, ctypes.c_size_t(0), 1)), 0)


def _call(function: str, *arguments: object) -> int:
    # Passed as they are, integers would leave the upper half of a register undefined.
    wide = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    if (result := int(getattr(libc, function)(*wide))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), function)
    return result


def _enter_namespaces(plan: Plan) -> None:
    """Landlock allows whole trees. Mounts protect paths inside them, and file modes and times."""
    import fcntl

    ids = {"uid_map": os.geteuid(), "gid_map": os.getegid()}
    own_network = 0 if plan["network"] else CLONE_NEWNET
    _call("unshare", CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWIPC | own_network)
    Path("/proc/self/setgroups").write_text("deny")
    for name, id in ids.items():
        Path("/proc/self", name).write_text(f"{id} {id} 1")
    _continue_in_child()  # The child is PID 1. When it ends, the whole namespace ends.

    _mount(None, "/", None, MS_REC | MS_PRIVATE)
    _set_attributes("/", MOUNT_ATTR_RDONLY)
    for target, source in plan["writable"].items():
        _mount(source, target, None, MS_BIND | MS_REC)
        with contextlib.suppress(PermissionError):  # It is read-only outside too.
            _set_attributes(target, clear=MOUNT_ATTR_RDONLY, recursive=False)
    _mount("proc", "/proc", b"proc", MS_RDONLY | MS_NOSUID_NODEV_NOEXEC)
    for path, kind, _ in plan["mounts"]:
        if kind == "empty":
            _mount("tmpfs", path, b"tmpfs", MS_RDONLY)
            continue
        _mount(os.devnull if kind == "closed" else path, path, None, MS_BIND | MS_REC)
        if kind != "pinned":
            _set_attributes(path, MOUNT_ATTR_RDONLY | MOUNT_ATTR_NODEV)
    if own_network:
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def _continue_in_child(meanwhile: Callable[[], None] | None = None) -> None:
    """Fork. The parent waits and exits as the child does. The command must not trace it."""
    _call("prctl", PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    _call("prctl", PR_SET_DUMPABLE, 0, 0, 0, 0)
    if child := os.fork():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if meanwhile:
            threading.Thread(target=meanwhile).start()
        while (ended := os.wait())[0] != child:
            pass
        code = os.waitstatus_to_exitcode(ended[1])
        os._exit(code if code >= 0 else 128 - code)


def _mount(source: str | None, target: str, kind: bytes | None, flags: int) -> None:
    _call("mount", source and os.fsencode(source), os.fsencode(target), kind, flags, None)


def _set_attributes(path: str, set: int = 0, *, clear: int = 0, recursive: bool = True) -> None:
    change = struct.pack("4Q", set, clear, 0, 0)
    flags = AT_RECURSIVE if recursive else 0
    _call("syscall", MOUNT_SETATTR, AT_FDCWD, os.fsencode(path), flags, change, len(change))


def _require_mounted(mounts: list[tuple[str, str, list[int]]]) -> None:
    """Another command could have swapped a folder for a link while the mounts were being made."""
    lines = Path("/proc/self/mountinfo").read_bytes().split(b"\n")[:-1]
    points = {
        re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), line.split(b" ")[4])
        for line in lines
    }
    for path, kind, identity in mounts:
        found = os.lstat(path)
        same = kind in ("empty", "closed") or [found.st_dev, found.st_ino] == identity
        if not same or os.fsencode(path) not in points:
            raise OSError(errno.ESTALE, "it changed while the sandbox was set up", path)


def _guard_mounts(plan: Plan) -> None:
    """Kill the command if a mount is lost, as when an editor outside replaces a protected file."""
    try:
        with Path("/proc/self/mountinfo").open() as table:
            changes = select.poll()
            changes.register(table, select.POLLPRI)
            while plan["mounts"]:
                _require_mounted(plan["mounts"])
                changes.poll(RECHECK_MILLISECONDS)  # A rename is not announced.
    except Exception:
        os.write(plan["ready"], b"x")
        os._exit(128 + signal.SIGKILL)  # This ends every process of the namespace.


def _drop_privileges() -> None:
    """Drop all capabilities. The second call keeps root from regaining them at the next exec."""
    version_3 = ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0))
    _call("capset", version_3, bytes(24))
    _call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def _landlock(plan: Plan) -> None:
    abi = landlock_abi()
    every_right = (1 << RIGHTS_BY_ABI.get(abi, 16)) - 1
    handled = struct.pack("3Q", every_right, 0, SCOPE_SOCKETS_AND_SIGNALS if abi >= 6 else 0)
    ruleset = _call("syscall", LANDLOCK_CREATE_RULESET, handled, len(handled), 0)
    granted = {
        **dict.fromkeys([*plan["readable"], "/proc"], EXECUTE | READ_FILE | READ_DIR),
        **dict.fromkeys(plan["devices"], READ_FILE | WRITE_FILE | TRUNCATE),
        **dict.fromkeys(plan["writable"], every_right & ~(MAKE_CHAR | MAKE_BLOCK)),
    }
    for path, rights in granted.items():
        with contextlib.suppress(FileNotFoundError):
            descriptor = os.open(path, os.O_PATH)
            rights &= every_right if Path(path).is_dir() else every_right & FILE_RIGHTS
            beneath = struct.pack("=Qi", rights, descriptor)
            _call("syscall", LANDLOCK_ADD_RULE, ruleset, 1, beneath, 0)
    _call("syscall", LANDLOCK_RESTRICT_SELF, ruleset, 0)


def _filter_calls(families: list[int]) -> None:
    """Use seccomp to refuse other socket families, user namespaces, and ways around both.

    In its own user namespace, a command could escape the mounts that protect files.
    """
    architecture, new_socket, new_pair, keyring, cloning = ARCHITECTURES[os.uname().machine]
    load, equal, at_least, has_bit, masked, give = 0x20, 0x15, 0x35, 0x45, 0x54, 0x06
    number, arch, first_argument, second_argument = 0, 4, 16, 24
    allow, refuse = (give, 0, 0, 0x7FFF0000), (give, 0, 0, 0x50000 | errno.EACCES)

    def when(test: int, value: int, *then: tuple[int, int, int, int]) -> list[Any]:
        return [(test, 0, len(then), value), *then]

    any_family = [each for family in families for each in when(equal, family, allow)]
    # One of a pair of datagram sockets can still send to any address.
    stream = [(load, 0, 0, second_argument), (masked, 0, 0, 0xF)]
    stream += [*when(equal, socket.SOCK_STREAM, allow), *when(equal, socket.SOCK_SEQPACKET, allow)]
    same_user = [(load, 0, 0, first_argument), *when(has_bit, CLONE_NEWUSER, refuse), allow]
    program = [
        *[(load, 0, 0, arch), (equal, 1, 0, architecture), refuse, (load, 0, 0, number)],
        *when(at_least, 0x40000000, refuse),  # The x32 numbers for the same calls.
        *(each for call in (*keyring, IO_URING_SETUP) for each in when(equal, call, refuse)),
        *(each for call in cloning for each in when(equal, call, *same_user)),
        # seccomp cannot read the flags of clone3. On ENOSYS, callers fall back to clone.
        *when(equal, CLONE3, (give, 0, 0, 0x50000 | errno.ENOSYS)),
        *when(equal, new_socket, (load, 0, 0, first_argument), *any_family, refuse),
        *([] if socket.AF_UNIX in families else when(equal, new_pair, *stream, refuse)),
        allow,
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    _call("prctl", PR_SET_SECCOMP, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)


if __name__ == "__main__":
    with os.fdopen(int(sys.argv[1])) as file:
        given = json.load(file)
    try:
        confine(given)
    except OSError as error:
        sys.exit(f"{error.filename}: {error.strerror}")
