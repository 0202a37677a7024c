"""All decisions about drafts: events in, commands out, with no I/O and no clock.

Start at `controller.py`. A `SequenceState` has a `Proposal`, its draft. A `Batch` is the sequences
on one tail, and takes one round for each verdict. The `Planner` holds what has been learned.
"""
