"""Grammars for text: patterns, formats and lengths."""
