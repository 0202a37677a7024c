"""The part of a target's plugin that knows no engine. It needs no torch.

In the HTTP process: endpoint, with links and one_shot. In the scheduler: draft_table, which also
says how long a step may wait, and step_timer. drafts has the arrays that pass between them, and
widths the sizes of steps.
"""
