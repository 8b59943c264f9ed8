import pytest

from gateway.cli.settings import read_settings
from schemas.config import DEFAULT_MODELS
from schemas.errors import SetupError

FILE = """
host = "0.0.0.0"
port = 1
dtype = "float32"

[[models]]
model = "a"
served_model_name = "chat"
max_model_len = 64

[[models]]
model = "b"
"""


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        path = tmp_path / "logitgate.toml"
        path.write_bytes(text.encode(encoding))
        return str(path)

    return write


def names(settings):
    return [model.names for model in settings.named_models()]


def test_defaults():
    settings = read_settings({})
    assert (settings.host, settings.port) == ("127.0.0.1", 8000)
    assert tuple(model.model for model in settings.models) == DEFAULT_MODELS


def test_flags_beat_variables_which_beat_the_file(config, monkeypatch):
    monkeypatch.setenv("LOGITGATE_PORT", "2")
    monkeypatch.setenv("LOGITGATE_DTYPE", "BFloat16")
    settings = read_settings({"port": "3", "host": None, "models": []}, config(FILE))
    assert (settings.host, settings.dtype, settings.port) == ("0.0.0.0", "bfloat16", 3)
    assert names(settings) == [["chat"], ["b"]]


def test_lists_in_variables_are_separated_by_commas(monkeypatch):
    monkeypatch.setenv("LOGITGATE_MODELS", "a/b, my models/c,")
    assert names(read_settings({})) == [["a/b"], ["my models/c"]]


def test_served_names_go_all_to_one_model_or_one_to_each():
    flags = {"served_model_name": ["x", "y"]}
    assert names(read_settings(flags | {"models": ["a"]})) == [["x", "y"]]
    assert names(read_settings(flags | {"models": ["a", "b"]})) == [["x"], ["y"]]
    with pytest.raises(SetupError, match="--served-model-name: needs one name for each of 3"):
        read_settings(flags | {"models": ["a", "b", "c"]})
    with pytest.raises(SetupError, match="name the models too"):
        read_settings(flags)


def test_a_file_saved_on_windows_reads_the_same(config):
    clean = read_settings({}, config(FILE))
    assert read_settings({}, config(FILE.replace("\n", "\r\n"), "utf-8-sig")) == clean
    with pytest.raises(SetupError, match="UTF-8"):
        read_settings({}, config(FILE, "utf-16"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Port = 1", "Port: unknown field; did you mean `port`"),
        ("port = ", "not valid TOML.*line 1|not valid TOML.*end of document"),
        ("[[models]]\nmodel = 'a'\ndtpye = 'x'", r"models\[0\].dtpye: .*did you mean `dtype`"),
        ("models = ['a', 'a']", "two models are named 'a'"),
    ],
)
def test_a_bad_file_names_the_cause(config, text, message):
    with pytest.raises(SetupError, match=f"logitgate.toml: .*(?:{message})"):
        read_settings({}, config(text))


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("LOGITGATE_PORT", "http")
    with pytest.raises(SetupError, match=r"^LOGITGATE_PORT: .*integer"):
        read_settings({})
