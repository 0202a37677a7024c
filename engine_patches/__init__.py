"""What runs inside an engine, and the protocol that it shares with the gateway."""
