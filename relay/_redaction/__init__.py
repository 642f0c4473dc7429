"""Removes credentials from events, and leaves all other content unchanged."""
