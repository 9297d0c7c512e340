"""Long-term memory, and its search."""
