"""The durable kernel: steps, the state of a run, waits and the built-in middleware."""
