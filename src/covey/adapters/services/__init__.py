"""Adapters for vendors' hosted agents and agent programs."""
