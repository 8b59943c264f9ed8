"""Two ways to turn a scheduled batch into logits, and the choice between them."""
