"""Finds mistakes before a run starts, and for `covey check` and `covey doctor`."""
