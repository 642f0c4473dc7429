"""Reading ATIF v2, coding agents' logs and OTLP JSON through the `atif` package."""
