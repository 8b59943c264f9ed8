"""The HTTP interface: thin routes over the chat, decision and rerank services."""
