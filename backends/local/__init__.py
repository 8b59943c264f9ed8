"""The batching engine that runs models in this process."""
