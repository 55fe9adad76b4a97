"""One engine on several ranks. Rank 0 leads: it alone schedules and samples, and the workers replay its steps."""
