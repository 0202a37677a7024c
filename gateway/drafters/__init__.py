"""Tails as drafters: one small interface, one file for each engine."""
