"""Scopes, decorators and marks, which emit the events."""
