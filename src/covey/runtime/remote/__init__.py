"""Hands runs to a cluster, and follows them there."""
