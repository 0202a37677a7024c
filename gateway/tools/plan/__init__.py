"""`spectre plan`: predicts a fleet's speed-up by simulation."""
