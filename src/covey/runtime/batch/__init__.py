"""Batches: read rows, start a child run for each, and write the results."""
