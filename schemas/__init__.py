"""Data only: wire models, settings and errors."""
