"""The widths of steps that are padded for CUDA graphs. A width counts the target's own token."""

DEFAULT_WIDTH, MAX_WIDTH = 8, 64
# Beside the narrowest and the widest. Each costs a set of graphs: start-up time and GPU memory.
NARROW_WIDTHS = (3, 5)
STACKED_WIDTHS = (8, 16)  # on SGLang, beside a local drafter's own
# Four draft tokens at batch 128. Far past a GPU's ridge point, a row costs as much as a request.
ROW_BUDGET = 640
