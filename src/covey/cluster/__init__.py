"""A cluster's worker: Temporal says which runs to take further, and the journal holds the rest."""

from covey.cluster.worker import Worker

__all__ = ["Worker"]
