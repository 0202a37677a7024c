"""Every decision about drafts. Events in, commands out: no I/O and no clock."""
