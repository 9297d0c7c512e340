"""Time-limited access to resources: the guardian, and APS delegation chains."""
