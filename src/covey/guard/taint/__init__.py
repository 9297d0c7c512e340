"""Where untrusted text comes in, and what an agent that has seen some may still do."""
