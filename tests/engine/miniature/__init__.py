"""The engine's hard cases, on real engines with tiny random models."""
