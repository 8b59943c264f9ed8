"""Ticket triage: send each ticket to a team, or to a person if the model isn't sure.

python examples/triage.py ["a ticket" ...]

The server is at LOGITGATE_BASE_URL, by default http://127.0.0.1:8000.
"""

import os
import sys

from openai import APIConnectionError, OpenAI

URL = os.environ.get("LOGITGATE_BASE_URL", "http://127.0.0.1:8000").rstrip("/").removesuffix("/v1")
TEAMS = {
    "billing": "Charges, invoices and refunds",
    "shipping": "Parcels and delivery",
    "accounts": "Passwords and signing in",
}
TICKETS = [
    "I was charged twice for my order. Please refund one of the payments.",
    "My parcel was due on Monday and the courier still hasn't come.",
    "The reset link has expired, and now I can't sign in.",
    "Hello, I have a question.",
]
# Choose it from your own labelled tickets, with `logitgate calibrate`.
LEAST_CONFIDENCE = 0.3


def main(tickets: list[str]) -> None:
    client = OpenAI(base_url=f"{URL}/v1", api_key=os.environ.get("LOGITGATE_API_KEY", "unused"))
    question = {
        "type": "choice",
        "instructions": "Which team should handle this?",
        "choices": [{"value": name, "description": work} for name, work in TEAMS.items()],
    }
    for ticket in tickets:
        # The name `jev-latest` means whichever of the server's models makes its decisions.
        reply = client.decisions.create(model="jev-latest", input=ticket, questions=[question])
        (answer,) = reply.answers
        team = answer.choice if answer.confidence >= LEAST_CONFIDENCE else "a person"
        print(f"{team:<9} {answer.confidence:.2f}  {ticket}")


if __name__ == "__main__":
    try:
        main(sys.argv[1:] or TICKETS)
    except APIConnectionError:
        sys.exit(f"No server answers at {URL}. Start one with `make serve`.")
