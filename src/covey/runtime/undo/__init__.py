"""Undoes a run's effects, in a run of its own."""
