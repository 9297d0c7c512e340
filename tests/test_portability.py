"""What can be tested of Windows without it: that no import needs what only POSIX has."""

import subprocess
import sys

import pytest

# Python and other packages choose by `sys.platform`, so they are imported before anything is taken
# away, and only covey's own modules again afterwards.
SCRIPT = """
import importlib, os, pkgutil, select, signal, socket, sys
from unittest.mock import MagicMock

import covey

MODULES = "fcntl grp posix pty pwd readline resource syslog termios tty"
ATTRIBUTES = {
    os: "chown fchmod fchown fork getegid geteuid getgid getpgid getpgrp getuid killpg mkfifo "
    "openpty pread setsid statvfs sysconf tcgetpgrp uname wait4 waitid O_CLOEXEC O_DIRECTORY "
    "O_NOCTTY O_NOFOLLOW O_NONBLOCK O_PATH WNOHANG",
    select: "epoll poll PIPE_BUF POLLIN POLLPRI",
    signal: "alarm pthread_sigmask setitimer SIGALRM SIGCHLD SIGCONT SIGHUP SIGKILL SIGPIPE "
    "SIGQUIT SIGSTOP SIGTSTP SIGUSR1 SIGUSR2 SIGWINCH SIGXFSZ",
    socket: "send_fds AF_NETLINK AF_UNIX SOCK_CLOEXEC SOCK_NONBLOCK",
}
names = [each.name for each in pkgutil.walk_packages(covey.__path__, "covey.")]
names = [name for name in names if name != "covey.__main__" and ".examples." not in name]


def import_with_stand_ins(name):
    while True:
        try:
            return importlib.import_module(name)
        except (ModuleNotFoundError, covey.ConfigError) as error:  # For a framework or an extra.
            absent = (error.__cause__ or error).name
            assert absent not in sys.modules and absent.partition(".")[0] != "covey", error
            sys.modules[absent] = MagicMock(__path__=[], __spec__=None)


for name in names:
    import_with_stand_ins(name)

for name in ("covey", *names):
    del sys.modules[name]
sys.modules.update(dict.fromkeys(MODULES.split()))
for module, attributes in ATTRIBUTES.items():
    for attribute in attributes.split():
        vars(module).pop(attribute, None)
for name in names:
    importlib.import_module(name)
print(len(names))
"""


@pytest.mark.slow
def test_every_module_imports_without_posix():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 200
