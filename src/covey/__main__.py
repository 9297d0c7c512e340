import os
import sys

# `python -m` puts the current folder on the path, and the `covey` command does not. With it there,
# any file that an agent writes could be imported, so the policy would judge writes differently.
if not sys.flags.safe_path and sys.path[0] == os.getcwd():  # noqa: PTH109
    del sys.path[0]

from covey.cli import main

main()
