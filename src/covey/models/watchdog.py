"""Runs a command until this script's standard input closes.

covey holds the other end of that pipe, and the system closes it however covey ends. So even a
`kill -9` leaves no server behind. This runs as a script, and imports nothing of covey's.
"""

import os
import subprocess
import sys
import threading

GRACE_SECONDS = 3


def supervise(command: list[str]) -> int:
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)

    def stop_when_stdin_closes() -> None:
        os.read(0, 1)
        child.terminate()
        try:
            child.wait(GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            child.kill()

    threading.Thread(target=stop_when_stdin_closes, daemon=True).start()
    code = child.wait()
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(supervise(sys.argv[1:]))
