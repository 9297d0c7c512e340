"""The journal's own errors."""

from covey.types.errors import ConfigError, JournalError


class Tampered(ValueError):
    """A stored value does not match its signature. Callers get this as `Damaged`."""


class Damaged(JournalError):
    """A part of the journal is not as it was written. Trying again does not help."""


class Busy(ConfigError):
    """Another process holds the run's lease."""

    kind = "busy"


DAMAGE = (ValueError, LookupError, TypeError)
"""What reading a damaged cell may raise."""
