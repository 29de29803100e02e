"""Starting a command on several ranks, in Docker or on Slurm."""
