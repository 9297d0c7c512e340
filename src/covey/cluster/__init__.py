"""A cluster's worker. Temporal says which runs to execute, and the journal holds their state."""

from covey.cluster.worker import Worker

__all__ = ["Worker"]
