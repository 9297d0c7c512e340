"""Pools, which limit how many tasks an agent runs at once, across all processes."""
