"""Each job at a usual size and at ten times that. Nothing should grow faster than the job does.

    uv run python -m benchmarks.growth [NAME...]    # Jobs, or their files. Linux or macOS.

A job is a function with `@job` in any file here. It checks that its work was done.
"""
