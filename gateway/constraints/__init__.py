"""From what a request demands of its reply to a grammar that allows nothing else."""
