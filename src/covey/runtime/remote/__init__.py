"""Submits runs to a cluster, and follows their progress."""
