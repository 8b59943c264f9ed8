"""The HTTP interface: thin routes over the chat and rerank services."""
