"""Budgeted reasoning: stream a thought of limited length, and then weigh two fixed answers.

logitgate serve Qwen/Qwen3-0.6B
python examples/reasoning.py [BUDGET]

A model that doesn't think, such as the default one, goes straight to the answer. The server is at
LOGITGATE_BASE_URL, by default http://127.0.0.1:8000.
"""

import os
import sys

from openai import APIConnectionError, OpenAI

URL = os.environ.get("LOGITGATE_BASE_URL", "http://127.0.0.1:8000").rstrip("/").removesuffix("/v1")
QUESTION = "A train leaves at 9:40 and takes 85 minutes. Does it arrive before 11:00?"


def main(budget: int) -> None:
    client = OpenAI(base_url=f"{URL}/v1", api_key=os.environ.get("LOGITGATE_API_KEY", "unused"))
    model = next(each.id for each in client.models.list() if each.kind == "language model")
    stream = client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": QUESTION}],
        stream=True,
        stream_options={"include_usage": True},
        extra_body={
            "reasoning_budget": budget,
            "guided_choice": ["Yes", "No"],
            "choice_logprobs": True,
        },
    )
    for chunk in stream:
        # The SDK keeps fields that it doesn't know, as attributes.
        for choice in chunk.choices:
            print(getattr(choice.delta, "reasoning_content", ""), end="", flush=True)
            for option in getattr(choice, "choice_logprobs", []):
                print(f"\n{option['choice']}: {option['probability']:.2f}", end="")
        if chunk.usage:
            spent = chunk.usage.completion_tokens_details.reasoning_tokens
            print(f"\nIt thought for {spent} tokens, on a budget of {budget}.")


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]) if sys.argv[1:] else 200)
    except APIConnectionError:
        sys.exit(f"No server answers at {URL}. Start one with `make serve`.")
