import os

# Triton reads it when it is first imported, which torch or xgrammar may do.
os.environ.setdefault("TRITON_INTERPRET", "1")
