"""TVMScript, read without running it."""
