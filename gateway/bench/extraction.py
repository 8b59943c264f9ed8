"""A small extraction task with known answers, to see what a constraint does to accuracy."""

import json
import random

from gateway.bench.workloads import Json

_NAMES = "Ann Lee,Omar Haddad,Mei Tanaka,Luis Ortega,Priya Nair,Tom Becker,Zoe Martin,Ivan Petrov"
_JOBS = "teacher,software engineer,nurse,pilot,truck driver,chef,architect,farmer"
_CITIES = "Paris,Nairobi,New York,Osaka,Lima,Oslo,Cape Town,Toronto"
_FORMS = (
    "{name}, {age}, works as a {job} in {city} and has a {pet}.",
    "In {city} lives a {age}-year-old {job} called {name}, who owns a {pet}.",
    "{name} moved to {city} with a {pet} last year. Now {age}, {name} is a {job}.",
)
_PETS = ["cat", "dog", "parrot"]
_FIELDS = {
    "name": {"type": "string"},
    "age": {"type": "integer"},
    "job": {"type": "string"},
    "city": {"type": "string"},
    "pet": {"enum": _PETS},
}
FIELD_COUNT = len(_FIELDS)


def example(number: int, fields: int) -> tuple[Json, Json]:
    """A request and its right answer. The same number gives the same example.

    With fewer fields than facts, only the schema says which, so the model wants to write others.
    """
    source = random.Random(number)
    name, job, city = (source.choice(words.split(",")) for words in (_NAMES, _JOBS, _CITIES))
    age, pet = source.randint(19, 79), source.choice(_PETS)
    truth = {"name": name, "age": age, "job": job, "city": city, "pet": pet}
    text = source.choice(_FORMS).format(**truth)
    prompt = f"{text}\n\nGive this person's {', '.join(_FIELDS)} as JSON."
    wanted = source.sample(list(_FIELDS), fields)
    truth = {key: value for key, value in truth.items() if key in wanted}
    properties = {key: _FIELDS[key] for key in truth}
    schema = {"type": "object", "properties": properties, "required": list(truth)}
    return request(prompt, schema), truth


def request(prompt: str, schema: Json) -> Json:
    return {
        "messages": [{"role": "user", "content": prompt}],
        "temperature": 0,
        "max_tokens": 120,
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
    }


def answer_of(reply: Json) -> Json:
    """Empty unless the reply holds an object."""
    try:
        return dict(json.loads(reply["choices"][0]["message"]["content"]))
    except TypeError, ValueError:
        return {}


def right_fields(reply: Json, truth: Json) -> int:
    answer = answer_of(reply)
    return sum(str(answer.get(key)).lower() == str(value).lower() for key, value in truth.items())
