"""Targets and tails in virtual time, around the real controller and the real draft scheduler."""
