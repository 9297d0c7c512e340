"""The journal as a file, for the processes of one machine."""
