"""The OpenTelemetry sink."""
