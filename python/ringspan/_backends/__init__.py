"""The execution of a plan's steps: the transfers, and the backends that compute everything else."""
