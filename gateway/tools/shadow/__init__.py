"""`spectre shadow`: measures drafters on a log of answers."""
