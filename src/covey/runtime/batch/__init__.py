"""Batches and evaluations: read rows or cases, start a child run for each, write the results."""
