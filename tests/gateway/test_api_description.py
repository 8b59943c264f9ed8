"""/openapi.json and /docs: every route is described, and its examples work as they are."""

import json
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from gateway.http.examples import EXAMPLES
from schemas.config import DEFAULT_MODELS
from tests.support.browser import chromium, visiting
from tests.support.models import MINILM, SMOLLM
from tests.support.upstreams import gateway

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
KEY = "the-key"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="module")
def locked(loader):
    settings = {"api_key": [KEY], "max_model_len": 512, "readout": "likelihood"}
    with gateway(loader, SMOLLM, MINILM, EMBEDDER, **settings) as server:
        yield server


@pytest.fixture(scope="module")
def operations(locked):
    paths = locked.http.get("/openapi.json").json()["paths"]
    return {(method, path): one for path, each in paths.items() for method, one in each.items()}


def examples(operation):
    return operation["requestBody"]["content"]["application/json"]["examples"]


def test_every_post_route_has_an_example(operations):
    posts = {
        path: operation for (method, path), operation in operations.items() if method == "post"
    }
    assert posts.keys() == EXAMPLES.keys()
    assert all(map(examples, posts.values()))


@pytest.mark.parametrize(
    ("path", "title"), [(path, title) for path, bodies in EXAMPLES.items() for title in bodies]
)
def test_an_example_works_as_it_is(locked, operations, path, title):
    body = examples(operations["post", path])[title]["value"]
    assert "model" not in body
    response = locked.http.post(path, json=body, headers=AUTHORIZED)
    assert response.status_code == 200, response.text
    assert '"error"' not in response.text


def test_the_example_of_a_models_name_is_a_default_model(locked, operations):
    (name,) = operations["get", "/v1/models/{name}"]["parameters"]
    assert [each["value"] for each in name["examples"].values()] == [*DEFAULT_MODELS]
    assert MINILM in DEFAULT_MODELS
    card = locked.http.get(f"/v1/models/{quote(MINILM, safe='')}", headers=AUTHORIZED)
    assert card.json()["id"] == MINILM


def test_every_route_has_a_summary_of_its_own(operations):
    summaries = [operation["summary"] for operation in operations.values()]
    assert len(set(summaries)) == len(summaries)
    # FastAPI's fallback is the function's name, in title case.
    assert [each for each in summaries if each.istitle() or len(each) > 60] == []


def test_a_route_is_said_to_need_a_key_if_it_does(locked, operations):
    for (method, path), operation in operations.items():
        is_refused = locked.http.request(method, path).status_code == 401
        assert bool(operation["security"]) == is_refused, path


@pytest.mark.parametrize("prefix", ["", "/behind/a/proxy"])
def test_an_example_runs_from_the_page_with_a_key(locked, prefix):
    with chromium() as browser, visiting(browser, locked.url, "docs", prefix=prefix) as page:
        page.get_by_role("button", name="Authorize", exact=True).click()
        page.locator(".modal-ux input").fill(KEY)
        page.get_by_role("button", name="Apply credentials").click()
        page.locator(".modal-ux").get_by_text("Close").click()
        page.get_by_text("Rank documents for a query").click()
        expect(page.locator("textarea")).to_contain_text("Berlin")
        page.get_by_role("button", name="Execute").click()
        reply = json.loads(page.locator(".live-responses-table .highlight-code pre").inner_text())
        assert [result["index"] for result in reply["results"]] == [1, 0]
