"""What steps do to the workspace's files: recorded, shown, undone, and kept apart in worktrees."""
