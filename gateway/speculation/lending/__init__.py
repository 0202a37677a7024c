"""When a tail may draft: its queue of calls, its slowdown budget and its breaker."""
