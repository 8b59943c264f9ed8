"""Chat and plain completions, from request to reply."""
