"""The only directory that Relay adds to a subprocess's PYTHONPATH."""
