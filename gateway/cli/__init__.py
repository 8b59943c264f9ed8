"""The `logitgate` command: one module for each subcommand."""
