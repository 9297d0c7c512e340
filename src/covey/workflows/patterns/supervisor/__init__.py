"""`supervisor`: a planner splits a task, workers do it, a critic checks and a reviewer judges."""
