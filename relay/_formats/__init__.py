"""The formats that runs are written in."""
