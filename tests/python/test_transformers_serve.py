"""`python -m foveal.transformers serve`, as a process on loopback."""

import http.client
import json
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from foveal._runtime._releases import major_minor
from tiny_models import TINY, tiny_model, transformers

command = pytest.importorskip("foveal.transformers.__main__")

recent = pytest.mark.skipif(major_minor(transformers.__version__) < (5, 27), reason="needs transformers 5.27")
with_a_web_server = pytest.mark.skipif(
    not transformers.utils.import_utils.is_serve_available(), reason="needs fastapi, uvicorn and openai"
)


def save(model, folder):
    """With a tokenizer whose words are the tokens' numbers."""
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(TINY["vocab_size"])}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def port(tmp_path):
    """That of a server which loads each model when a request first names the model."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --device cpu --continuous-batching"
    flags += " --cb-block-size 4 --cb-num-blocks 64 --cb-max-batch-tokens 8"
    with (tmp_path / "log").open("w") as log:
        arguments = [sys.executable, "-m", "foveal.transformers", "serve", *flags.split()]
        server = subprocess.Popen(arguments, stdout=log, stderr=log)
    try:
        while server.poll() is None:
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        assert server.poll() is None, (tmp_path / "log").read_text()
        yield port
    finally:
        server.terminate()
        server.wait()


def complete(port, model, prompt, stream=False):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=300)
    request = {"model": model, "prompt": " ".join(map(str, prompt)), "max_tokens": 6, "stream": stream}
    connection.request("POST", "/v1/completions", json.dumps(request), {"Content-Type": "application/json"})
    response = connection.getresponse()
    return response.status, response.read().decode()


@recent
@with_a_web_server
@pytest.mark.slow
def test_a_server_answers_as_eager_and_reports_a_refusal(port, tmp_path):
    eager = tiny_model("gemma2", auto=transformers.AutoModelForCausalLM)
    name = save(eager, tmp_path / "served")
    prompts = [torch.randint(1, TINY["vocab_size"], (length,)).tolist() for length in (19, 1, 7, 12)]
    with ThreadPoolExecutor(len(prompts)) as clients:
        answers = list(clients.map(lambda prompt: complete(port, name, prompt, len(prompt) < 10), prompts))
    for prompt, (status, body) in zip(prompts, answers, strict=True):
        assert status == 200, body
        events = [json.loads(line.removeprefix("data: ")) for line in body.splitlines() if "{" in line]
        text = "".join(choice["text"] for event in events for choice in event["choices"])
        expected = eager.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0, len(prompt) :]
        assert list(map(int, text.split())) == expected.tolist()

    # Only Foveal refuses this head size, so the refusal also shows that the models' processes run on Foveal.
    wide = save(tiny_model("llama", auto=transformers.AutoModelForCausalLM, head_dim=640), tmp_path / "refused")
    assert complete(port, wide, [1, 2])[0] == 500
    assert re.search(r"ValueError: .*640.*576", (tmp_path / "log").read_text())


@recent
@with_a_web_server
def test_foveal_is_the_default_and_another_choice_counts():
    from foveal.transformers._serve import Loader

    chosen = [Loader(attn_implementation=name).attn_implementation for name in (None, "foveal", "sdpa")]
    assert chosen == ["foveal", "foveal", "sdpa"]
    with pytest.raises(ValueError, match="Unsupported attention implementation: 'fovea'"):
        Loader(attn_implementation="fovea")


@recent
def test_the_command_says_what_it_lacks(monkeypatch):
    with pytest.raises(SystemExit, match="usage"):
        command.main([])
    monkeypatch.setattr(transformers.utils.import_utils, "is_serve_available", lambda: False)
    with pytest.raises(SystemExit, match=r"transformers\[serving\]"):
        command.main(["serve"])
    monkeypatch.setattr("foveal.transformers._batching.transformers.__version__", "5.17.0")
    with pytest.raises(SystemExit, match=r"needs transformers 5\.27 or later, and this is 5\.17\.0"):
        command.main(["serve"])
