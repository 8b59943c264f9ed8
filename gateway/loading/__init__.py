"""From settings to loaded models: one module for each kind."""
