"""A real llama.cpp server, on a Llama checkpoint that is converted to GGUF here."""

import json
import subprocess
import time
from contextlib import contextmanager, suppress

import gguf
import httpx2
from safetensors.torch import load_file

from backends.checkpoint import open_checkpoint
from gateway.http.listener import Listener


def convert(source, path):
    checkpoint = open_checkpoint(source)
    folder, config = checkpoint.fetch_weights(), checkpoint.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    ids, added = tokenizer["model"]["vocab"], {each["id"] for each in tokenizer["added_tokens"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types(
        [kinds.CONTROL if at in added else kinds.NORMAL for at in range(len(ids))]
    )
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring rows, where transformers pairs a head's two halves.
            halves = tensor.unflatten(0, (-1, 2, config.head_dim // 2))
            tensor = halves.transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, (".weight",)), tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@contextmanager
def llama_server(program, model):
    with Listener("127.0.0.1", 0) as free:
        url = free.url
    command = [program, "-m", model, "--port", url.rpartition(":")[2], "-np", "2", "-c", "1024"]
    command += ["--threads", "1"]  # More would spin against the tests' own.
    with (
        model.with_suffix(".log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            while not _is_ready(url):
                assert process.poll() is None, model.with_suffix(".log").read_text()
                time.sleep(0.1)
            yield url
        finally:
            process.kill()


def _is_ready(url):
    with suppress(httpx2.TransportError):
        return httpx2.get(f"{url}/health").is_success
    return False
