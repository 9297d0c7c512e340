"""A project on a cluster, and its workers as processes."""

import contextlib
import json
import subprocess

from tests.support import COVEY, write_files


def write_project(folder, settings, files):
    return write_files(folder, {"covey.yaml": json.dumps(settings), **files})


@contextlib.contextmanager
def workers(folder, count, *flags):
    command = [*COVEY, "-C", folder, "worker", *flags]
    with contextlib.ExitStack() as stack:
        started = []
        for _ in range(count):
            process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
            started.append(stack.enter_context(process))
            stack.callback(process.kill)
        for process in started:
            assert (said := process.stderr.readline()).startswith("Ready"), said
        yield started
