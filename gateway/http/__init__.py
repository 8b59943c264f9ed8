"""The HTTP interface: thin routes over the gateway's services."""
