"""The project's agents over A2A."""
