"""Where runs are stored: one append-only list of events per run, in SQLite or PostgreSQL."""
