"""Spans, their assignment to runs, and the conversations in them."""
