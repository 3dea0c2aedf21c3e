"""What the kernel benchmark is made of: workloads, contenders, limits and the report."""
