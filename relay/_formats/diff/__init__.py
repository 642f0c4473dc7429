"""Compares runs, for ``relay diff``, ``relay compare`` and the viewer."""
