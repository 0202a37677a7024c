"""Tokenizers, chat templates, and the way from one model's tokens to another's."""
