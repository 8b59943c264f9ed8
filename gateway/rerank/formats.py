"""The prompts that instruction-following rerankers were trained on, as chat templates."""

import json
import re

QWEN_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
KALM_INSTRUCTION = "Given a query, retrieve documents that answer the query."
JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".'
)


def _template(form: str) -> str:
    """Text at a template's end would lose a line break, so all of it is one expression."""
    roles = "".join(
        f"{{% set {role} = messages | selectattr('role', '==', '{role}') | join('', 'content') %}}"
        for role in ("system", "query", "document")
    )
    parts = re.split(r"\{(\w+)\}", form)
    return (
        roles
        + "{{ "
        + " ~ ".join(part if at % 2 else json.dumps(part) for at, part in enumerate(parts))
        + " }}"
    )


QWEN = _template(
    "<|im_start|>system\n{judge}<|im_end|>\n<|im_start|>user\n<Instruct>: {system}\n"
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
KALM_DECODER = _template(
    "<bos><start_of_turn>user\n{judge}\n\n<Instruct>: {system}\n<Query>: {query}<end_of_turn>\n"
    "<start_of_turn>model\n\n\n\n"
)
KALM_ENCODER = _template("<Document>: {document}")
