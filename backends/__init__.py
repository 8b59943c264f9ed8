"""Tokens in, tokens or numbers out. Nothing here knows of chat or HTTP routes."""
