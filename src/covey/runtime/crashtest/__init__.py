"""The crash test: resumes a recorded run at every point, offline, with today's code."""
