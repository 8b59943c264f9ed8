import pytest

from tests.support.models import MINILM, SMOLLM
from tests.support.servers import launched

# SmolLM2 knows nothing of thoughts, but whatever it writes after this opening is one.
THINKING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is not false %}<think>\n{% endif %}{% endif %}"
)
# A pooled connection would outlive its test's event loop, and warn when it is collected.
UNPOOLED = {"default_headers": {"Connection": "close"}}


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """Arguments for a server like the default one, whose language model has a second name."""
    config = tmp_path_factory.mktemp("server") / "logitgate.toml"
    config.write_text(
        f'[[models]]\nmodel = "{SMOLLM}"\nserved_model_name = ["{SMOLLM}", "gpt-5-pro"]\n'
        f'max_model_len = 1024\n[[models]]\nmodel = "{MINILM}"\n'
    )
    with launched("--config", str(config), "--dtype", "float32") as running:
        yield {"base_url": running.url, **UNPOOLED}


@pytest.fixture(scope="package")
def thinker(tmp_path_factory):
    """Arguments for a server that has keys, and a model that thinks."""
    template = tmp_path_factory.mktemp("thinker") / "template.jinja"
    template.write_text(THINKING_TEMPLATE)
    flags = ["--chat-template", str(template), "--api-key", "first", "--api-key", "second"]
    with launched(SMOLLM, *flags, "--dtype", "float32", "--max-model-len", "1024") as running:
        yield {"base_url": running.url, "api_key": "first", **UNPOOLED}
