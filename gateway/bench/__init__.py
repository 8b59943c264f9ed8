"""Workloads that time any OpenAI-compatible server."""
