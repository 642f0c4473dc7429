"""The subscriber base class, and the built-in subscribers."""
