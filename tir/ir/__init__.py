"""The immutable IR: nodes, index arithmetic, traversal, printing and errors."""
