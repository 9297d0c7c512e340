"""Adapters for agents that another Python framework runs in this process."""
