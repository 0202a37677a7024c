"""Targets and tails in virtual time, around the real core and the real lender."""
