import socket

import covey


@covey.agent
def whoami() -> str:
    """Says which machine ran it."""
    return socket.gethostname()
