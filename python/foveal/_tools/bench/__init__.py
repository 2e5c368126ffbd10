"""`foveal bench`. Start at rows.py, which times a file of workloads; docs/reference/bench.md is the manual."""
