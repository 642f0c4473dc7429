"""The NATS JetStream sink, and the collector that reads its stream."""
