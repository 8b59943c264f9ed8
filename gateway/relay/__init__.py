"""Chat and embeddings on an upstream that takes no tokens: passed on, checked, or refused."""
