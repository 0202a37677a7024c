"""From a step's logits to its committed tokens. Imports torch and triton alone."""
