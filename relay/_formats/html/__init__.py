"""The viewer, as one HTML page."""
