"""The interpreter, and a kit for property-testing rewrites."""
