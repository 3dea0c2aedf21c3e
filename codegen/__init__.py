"""From a scheduled function to a callable C kernel."""
