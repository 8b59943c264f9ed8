import os

import torch

# Triton reads it when it is first imported, which xgrammar or a later use of torch may do.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
