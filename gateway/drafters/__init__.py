"""Wrappers around an engine's drafter: they compress, translate, window and chunk its context."""
