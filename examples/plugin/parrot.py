"""A backend from a plain torch module: a small recurrent model that has learnt a few exchanges.

python parrot.py weights                        # trains it, in a few seconds
logitgate serve weights --backend parrot:load
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from torch import Tensor, nn

from backends.plugins import Plugin
from schemas.config import ModelSettings

END = "<end>"
TEMPLATE = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"
LESSONS = {
    "Hello!": "Hello! Polly here.",
    "What do you want?": "Polly wants a cracker.",
    "Are you a parrot?": "yes",
    "Are you a fish?": "no",
}


class Parrot(nn.Module):
    def __init__(self, tokens: int, width: int = 64) -> None:
        super().__init__()
        self.embed = nn.Embedding(tokens, width)
        self.memory = nn.GRU(width, width)
        self.head = nn.Linear(width, tokens)

    def forward(self, tokens: Tensor) -> Tensor:
        """From (length,) to the logits after each token, (length, tokens)."""
        logits: Tensor = self.head(self.memory(self.embed(tokens))[0])
        return logits


def load(settings: ModelSettings) -> Plugin:
    """The factory. `settings.model` is the MODEL that the server was given."""
    folder, device = Path(settings.model), settings.device
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    model = Parrot(tokenizer.get_vocab_size()).to(device).eval()
    model.load_state_dict(load_file(folder / "parrot.safetensors"))

    def logits(tokens: Sequence[int], count: int) -> Tensor:
        return model.forward(torch.tensor(tokens, device=device))[-count:]

    return Plugin(
        tokenizer=tokenizer,
        end_token=END,
        chat_template=TEMPLATE,
        context_length=256,
        logits=logits,
    )


def train(folder: Path) -> None:
    torch.manual_seed(0)
    tokenizer = ByteLevelBPETokenizer()
    texts = [*LESSONS, *LESSONS.values()]
    tokenizer.train_from_iterator(texts, min_frequency=1, special_tokens=[END], show_progress=False)
    exchanges = (f"{question}{END}{answer}{END}" for question, answer in LESSONS.items())
    examples = [torch.tensor(tokenizer.encode(text).ids) for text in exchanges]
    model = Parrot(tokenizer.get_vocab_size())
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for tokens in examples * 60:
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(tokens[:-1]), tokens[1:]).backward()
        optimiser.step()
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    save_file(model.state_dict(), folder / "parrot.safetensors")


if __name__ == "__main__":
    train(Path(sys.argv[1]))
