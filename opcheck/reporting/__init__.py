"""Report formats. Each reads results and nothing else."""
