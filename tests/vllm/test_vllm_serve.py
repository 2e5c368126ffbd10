"""`vllm serve` on loopback, under an OpenAI client."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import engines
import pytest

pytest.importorskip("vllm.envs")

import openai
import psutil

pytestmark = pytest.mark.skipif("FOVEAL_VLLM_OPS" not in os.environ, reason="needs the CPU ops of `make vllm`")


@pytest.fixture
def server(tmp_path):
    engines.save_random_model(tmp_path, num_attention_heads=4, num_key_value_heads=2, head_dim=32, sliding_window=24)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", tmp_path, "--attention-backend", "CUSTOM"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--served-model-name", "random", "--max-model-len", "512"]
    command += ["--tokenizer", "HuggingFaceTB/SmolLM2-135M-Instruct", "--max-num-batched-tokens", "256"]
    for name, value in engines.ON_CPU.items():
        command.append(f"--{name}" if value is True else f"--{name}={value if name == 'dtype' else json.dumps(value)}")
    log = tmp_path / "log"
    with log.open("w") as file:
        variables = os.environ | engines.CPU_VARIABLES
        process = subprocess.Popen(command, env=variables, stdout=file, stderr=file, start_new_session=True)
    try:
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None, log.read_text()
            time.sleep(0.5)
        direct = openai.DefaultHttpxClient(trust_env=False)  # and not through a proxy
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", http_client=direct)
        yield client, psutil.Process(process.pid), log
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGTERM)
            process.wait()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of the client's completions, which take token ids
def test_a_thousand_streams_of_which_some_are_cancelled(server):
    client, process, log = server

    def stream(seed):
        draw = random.Random(seed)
        prompt, is_cancelled = draw.choices(range(256), k=round(400 ** draw.random())), seed % 10 == 0
        tokens = 100 if is_cancelled else draw.randint(1, 6)
        asked = {"max_tokens": tokens, "temperature": 0, "extra_body": {"ignore_eos": True, "return_token_ids": True}}
        with client.completions.create(model="random", prompt=prompt, stream=True, **asked) as chunks:
            if is_cancelled:
                return len(next(chunks).choices[0].token_ids) > 0
            return sum(len(chunk.choices[0].token_ids) for chunk in chunks) == tokens

    def memory_after(seeds):
        with ThreadPoolExecutor(16) as pool:
            assert all(pool.map(stream, seeds))
        return sum(child.memory_info().rss for child in process.children(recursive=True))

    warm = memory_after(range(300))
    assert memory_after(range(300, 1000)) - warm < 32 << 20
    assert "Using Foveal" in log.read_text()
    assert "ERROR" not in log.read_text()
