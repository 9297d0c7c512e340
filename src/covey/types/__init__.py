"""The values that every other package passes around. Nothing here depends on a run."""
