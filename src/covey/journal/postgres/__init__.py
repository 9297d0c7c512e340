"""The journal on a PostgreSQL server, for many machines. Needs the `postgres` extra."""
