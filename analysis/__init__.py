"""Facts about programs, and the one proof engine."""
