"""`Runtime`, and everything that connects the lower layers to execute a run."""
