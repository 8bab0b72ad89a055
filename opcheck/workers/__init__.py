"""Worker processes: scheduling, resource limits, crash recovery and the compile cache."""
