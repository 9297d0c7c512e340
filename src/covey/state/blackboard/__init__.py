"""The blackboard: shared keys with versions, proposals and access rules."""
