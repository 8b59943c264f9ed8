"""The image's health check on real servers, and what compose.yaml and the Dockerfile promise."""

import json
import os
import re
import shlex
import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path

import pytest
import yaml

from gateway.cli import serve
from gateway.cli.settings import read_settings
from schemas.config import Settings
from tests.support.commands import failure
from tests.support.relayed import MockOpenAi
from tests.support.servers import launched
from tests.support.upstreams import Upstream

ROOT = Path(__file__).parents[1]
DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
COMPOSE = yaml.safe_load((ROOT / "compose.yaml").read_text())
SERVICES = COMPOSE["services"]
GATEWAYS = [name for name, service in SERVICES.items() if "build" in service]
REPLICAS = [name for name in SERVICES if name not in GATEWAYS]


def instruction(name):
    (arguments,) = re.findall(rf"^{name} (.*)", DOCKERFILE[: DOCKERFILE.index("AS tools")], re.M)
    return arguments


def image_environment():
    return dict(each.split("=", 1) for each in shlex.split(instruction("ENV")))


def health_check(**environment):
    """Runs the Dockerfile's own HEALTHCHECK command."""
    program, *arguments = json.loads(instruction("HEALTHCHECK").partition(" CMD ")[2])
    assert program == "python"
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def volumes(name):
    """A service's volumes, by the path that each is mounted at."""
    return dict(reversed(each.split(":")) for each in SERVICES[name]["volumes"])


@pytest.fixture
def url_file(tmp_path, monkeypatch):
    assert "LOGITGATE_URL_FILE" in image_environment()
    monkeypatch.setenv("LOGITGATE_URL_FILE", str(path := tmp_path / "url"))
    return path


def test_the_check_follows_a_server_whose_port_is_a_flag(url_file):
    with (
        MockOpenAi() as upstream,
        Upstream() as proxy,
        launched(upstream.name, "--upstream", upstream.url, "--api-key", "secret") as server,
    ):
        assert server.http.get("/health").status_code == 200
        result = health_check(http_proxy=proxy.url, no_proxy="")
        assert (result.returncode, result.stderr) == (0, "")
        assert proxy.headers == []

        server.process.kill()
        server.process.wait()
        result = health_check()
        assert result.returncode == 1
        assert re.fullmatch(rf"{server.url}/health: .*refused.*\n", result.stderr)


def test_the_check_fails_while_a_backend_is_down(url_file):
    with MockOpenAi() as upstream:
        upstream.kill()
        with launched(upstream.name, "--upstream", upstream.url, "--upstream-kind", "openai"):
            result = health_check()
    assert result.returncode == 1
    assert "503" in result.stderr


@pytest.mark.parametrize("is_created", [False, True])
def test_the_check_fails_in_one_line_before_the_url_is_written(url_file, is_created):
    if is_created:
        url_file.touch()
    result = health_check()
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)


def test_the_check_names_the_variable_that_it_needs():
    result = health_check()
    assert (result.returncode, result.stderr) == (1, "LOGITGATE_URL_FILE is not set\n")


def test_a_url_file_that_cannot_be_written_is_one_line(url_file, capsys):
    url_file.mkdir()
    message = failure(capsys, "serve", "--port", "0")
    assert message == f"logitgate: LOGITGATE_URL_FILE: can't write {url_file}: Is a directory"


@pytest.mark.parametrize("variable", ["HF_HOME", "NUMBA_CACHE_DIR", "TRITON_CACHE_DIR"])
def test_each_cache_outlives_its_container(variable):
    volume = instruction("VOLUME")
    assert Path(image_environment()[variable]).is_relative_to(volume)
    assert all(volumes(name)[volume] in COMPOSE["volumes"] for name in GATEWAYS)


def test_containers_do_not_share_a_url_file():
    assert not Path(image_environment()["LOGITGATE_URL_FILE"]).is_relative_to(instruction("VOLUME"))


@pytest.mark.parametrize("name", GATEWAYS)
def test_each_gateway_listens_where_its_port_is_published(name):
    service = SERVICES[name]
    command, *arguments = (re.sub(r"\$\{\w+:-(.*)\}", r"\1", each) for each in service["command"])
    serve.add_arguments(parser := ArgumentParser())
    settings = read_settings(vars(parser.parse_args(arguments)))
    (published,) = service["ports"]
    assert command == "serve"
    # These servers may have no key.
    assert re.fullmatch(rf"127\.0\.0\.1:\d+:{settings.port}", published)


@pytest.mark.parametrize("name", GATEWAYS)
def test_docker_waits_out_the_servers_grace(name):
    assert int(SERVICES[name]["stop_grace_period"].removesuffix("s")) > Settings().shutdown_grace


@pytest.mark.parametrize("name", SERVICES)
def test_each_service_is_restarted_when_it_exits(name):
    assert SERVICES[name]["restart"] == "unless-stopped"


@pytest.mark.parametrize("name", REPLICAS)
def test_a_replicas_check_fails_on_an_error_status(name):
    kind, *command, url = SERVICES[name]["healthcheck"]["test"]
    assert kind == "CMD"
    with Upstream() as replica:
        url = url.replace("http://127.0.0.1:8000", replica.url)
        assert url == f"{replica.url}/health"
        assert subprocess.run([*command, url], capture_output=True).returncode == 0
        replica.routes = dict
        assert subprocess.run([*command, url], capture_output=True).returncode != 0


def test_each_replica_has_a_compile_cache_of_its_own():
    caches = {volumes(name)["/root/.cache/vllm"] for name in REPLICAS}
    assert len(caches & set(COMPOSE["volumes"])) == len(REPLICAS) == 2


@pytest.mark.parametrize("name", REPLICAS)
def test_a_replicas_first_argument_is_the_gateways_model(name):
    assert SERVICES[name]["command"][0] == SERVICES["vllm-gateway"]["command"][1]
