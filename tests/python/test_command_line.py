import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch

import foveal
from foveal.__main__ import COMMANDS, main
from foveal._tools import hub
from foveal._tools.bench import workloads
from foveal._tools.bench.workloads import Workload


def test_info_describes_the_machine(capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert f"foveal {foveal.__version__}" in printed
    assert foveal._core.describe_machine().strip() in printed


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"foveal {foveal.__version__}\n"


def test_a_wrong_folder_is_reported_before_transformers_is_imported(tmp_path):
    code = "import sys; from foveal.__main__ import main; print(main(), 'transformers' in sys.modules)"
    for folder, reason in (tmp_path, "the folder has no config.json"), (tmp_path / "absent", "it is neither a folder"):
        command = [sys.executable, "-c", code, "generate", "--model", folder]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.stdout == "1 False\n"
        assert f"could not load {folder}: {reason}" in done.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    assert f"usage: foveal {command}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "module", "advice"),
    [
        ("generate", "transformers", "transformers"),
        ("generate", "huggingface_hub", "transformers"),
        ("bench host", "rich", "'foveal[bench]'"),
        ("bench video", "foveal_benchmarks", "./benchmarks, in a checkout of Foveal"),
    ],
)
def test_a_missing_extra_is_named(command, module, advice):
    program = f"import sys; sys.modules[{module!r}] = None; from foveal.__main__ import main; main()"
    result = subprocess.run([sys.executable, "-c", program, *command.split()], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, f"foveal {command} needs {module}: pip install {advice}\n")


@pytest.fixture
def saved(tmp_path):
    """A tiny model and its tokenizer, which are saved in tmp_path."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate("abcdefgh")}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, eos_token_id=None, **sizes))
    tokenizer.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    return model, tokenizer


def refusal(capsys, *arguments):
    capsys.readouterr()
    assert main([str(argument) for argument in arguments]) == 1
    (line,) = (line for line in capsys.readouterr().err.splitlines() if line and "Loading weights" not in line)
    assert line.startswith(f"foveal {arguments[0]}: ")
    return line


def test_generate_streams_the_greedy_text_of_a_folder(saved, tmp_path, capsys):
    model, tokenizer = saved
    expected = tokenizer.decode(model.generate(torch.tensor([[1, 2]]), max_new_tokens=5, do_sample=False)[0, 2:])

    assert main(["generate", "b c", "--model", str(tmp_path), "--max-new-tokens", "5", "--backend", "cpu"]) == 0
    printed = capsys.readouterr()
    assert printed.out == f"> b c\n{expected}\n"
    assert re.search(r", fused, float32 on cpu: 5 tokens, [\d.]+ tokens per second", printed.err)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "./no/such/folder"], "could not load ./no/such/folder: it is neither a folder nor a name"),
        (["--device", "gpu"], "--device is 'gpu'; this machine has cpu"),
        (["--device", "cuda:99"], "--device is 'cuda:99'"),
        (["--device", "cpu", "--backend", "cuda-hopper"], "backend is cuda-hopper, but the tensors are on cpu"),
        ([""], "the prompt '' has no tokens"),
    ],
)
def test_generate_refuses_an_argument_in_one_line(saved, tmp_path, capsys, arguments, message):
    assert message in refusal(capsys, "generate", "--model", tmp_path, *arguments)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("config.json", lambda data: data[:40]),
        ("config.json", lambda data: b"[]"),
        ("config.json", lambda data: data.replace(b'"llama"', b'"alpaca"')),
        ("config.json", lambda data: data.replace(b'"llama"', b'"vit"')),
        ("config.json", lambda data: data.replace(b'"hidden_size": 32', b'"hidden_size": "wide"')),
        ("config.json", lambda data: data.replace(b'"num_attention_heads": 2', b'"num_attention_heads": 0')),
        ("config.json", lambda data: data.replace(b'"hidden_size": 32', b'"hidden_size": 64')),
        ("model.safetensors", lambda data: data[:100]),
        ("tokenizer.json", lambda data: b"{}"),
    ],
)
def test_generate_refuses_a_damaged_model_in_one_line(saved, tmp_path, capsys, file, damage):
    (tmp_path / file).write_bytes(damage((tmp_path / file).read_bytes()))
    assert f"could not load {tmp_path}: " in refusal(capsys, "generate", "--model", tmp_path)


@pytest.fixture
def use_hub(monkeypatch, tmp_path):
    """Makes a port of this machine the Hub, and fails the test if a request is retried."""
    constants = pytest.importorskip("huggingface_hub.constants")
    # These keep the endpoint that they were made with, so they must exist before it changes.
    clients = pytest.importorskip("huggingface_hub.hf_api").api, pytest.importorskip("transformers.utils.hub").hf_api()

    def use(port):
        endpoint = f"http://127.0.0.1:{port}"
        for client in clients:
            monkeypatch.setattr(client, "endpoint", endpoint)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        settings = {"HUGGINGFACE_CO_URL_TEMPLATE": template, "ENDPOINT": endpoint, "HF_HUB_OFFLINE": False}
        for name, value in (settings | {"HF_HUB_CACHE": str(tmp_path / "hub")}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("time.sleep", lambda seconds: pytest.fail("a request was retried"))

    yield use
    hub._hub_answers.cache_clear()


def test_with_no_hub_generate_takes_a_cached_model_or_gives_up_at_once(saved, use_hub, tmp_path, capsys):
    cached, commit = tmp_path / "hub/models--owner--cached", "0" * 40
    for part in saved:
        part.save_pretrained(cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # and it does not listen
        use_hub(closed.getsockname()[1])
        assert refusal(capsys, "generate", "--model", "owner/absent").endswith("the Hub is out of reach")
        assert main(["generate", "a", "--model", "owner/cached", "--max-new-tokens", "1", "--backend", "cpu"]) == 0


@pytest.mark.parametrize(("status", "message"), [(404, "not a valid model identifier"), (503, "out of reach")])
def test_generate_says_in_one_line_that_the_hub_has_no_such_model(use_hub, capsys, status, message):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response_only(status)
            self.send_header("X-Error-Code", "RepoNotFound" if status == 404 else "")
            self.end_headers()

        do_GET = do_HEAD

    with HTTPServer(("127.0.0.1", 0), Hub) as server, ThreadPoolExecutor(1) as thread:
        thread.submit(server.serve_forever, 0.01)
        try:
            use_hub(server.server_port)
            assert message in refusal(capsys, "generate", "--model", "owner/misspelt")
        finally:
            server.shutdown()


COLUMNS = "suite,name,batch,q_len,kv_len,q_heads,kv_heads,head_dim,v_dim,mask,feature"
CLEAN = f"{COLUMNS}\ncpu,café,1,16,4096,4,2,64,64,causal,\n"


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace(",", "\t").encode("utf-16"),
        ("sep=;\r\n" + CLEAN.replace(",", ";").replace("4096", "4.096,00")).encode("cp1252"),
        CLEAN.replace(",", ", ").replace("4096", '"4,096"').replace("16", "16.0 ").encode(),
        (",,,\n" + CLEAN.replace("\n", ",,\n\n") + ",,,,,,,,,,,,\n").encode(),
        CLEAN.replace(COLUMNS, COLUMNS.title()).replace("causal,", "Causal").encode(),
        CLEAN.replace("suite", '"my\nnotes",suite').replace("cpu", '"a, b",cpu').encode(),
        CLEAN.replace("cpu", "CPU").encode(),
        f"My rows, by name; a draft\nsuite: cpu,,,\n\n{CLEAN}".encode(),
        ("Sizes" + ", more sizes" * 30 + "\n" + CLEAN.replace(",", ";")).encode(),
    ],
    ids=["bom", "mac", "utf-16", "european", "numbers", "blanks", "capitals", "notes", "CPU", "title", "commas"],
)
def test_a_workload_file_from_a_spreadsheet_reads_like_a_clean_one(tmp_path, data):
    (tmp_path / "rows.csv").write_bytes(data)
    assert workloads.read(tmp_path / "rows.csv") == [Workload("cpu", "café", 1, 16, 4096, 4, 2, 64, 64, "causal")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("", "lacks the columns suite, name"),
        ("PK\3\4\0\0" + "\xff" * 200_000, "is no CSV file"),
        (COLUMNS, "has no rows"),
        (CLEAN.replace("kv_len", "keys"), "lacks the columns kv_len;"),
        (CLEAN.replace("4096", "4k"), "line 2: kv_len is '4k'; use a whole number"),
        (CLEAN.replace("4096", "4.096"), "kv_len is '4.096'"),
        (CLEAN.replace("4096", "4,096,000"), "it has 13 cells; the first line names 11"),
        (CLEAN.replace("4096", "4.000").replace(",", "\t"), "kv_len is '4.000', whose point may mark thousands"),
        (CLEAN.replace("feature", "Batch"), "two columns named batch"),
        (CLEAN.splitlines()[1] + "\n" + CLEAN, "line 1: it is a row above the header"),
        (CLEAN.replace(",2,", ",0,"), "kv_heads is '0'"),
        (CLEAN.replace(",2,", ",3,"), "q_heads is 4; use a multiple of kv_heads, 3"),
        (CLEAN.replace("4096", "8"), "q_len is 16; with the mask causal, use at most kv_len, 8"),
        (CLEAN.replace(",64,64,causal,", ""), "head_dim is ''"),
        (CLEAN.replace("causal", "window"), "mask is 'window'; use one of none, causal, window1024"),
        (CLEAN.replace("causal,", "causal,rings"), "the feature of café is 'rings'"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_bench_refuses_a_workload_file_in_one_line(tmp_path, capsys, text, message):
    if text is not None:
        (tmp_path / "rows.csv").write_bytes(text.encode())
    assert message in refusal(capsys, "bench", "--workloads", tmp_path / "rows.csv", "--csv", tmp_path / "results.csv")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench host cpu", "unrecognized arguments: cpu"),
        ("bench video scaling", "unrecognized arguments: scaling"),
        ("bench models --peers", "unrecognized arguments: --peers"),
        ("bench --dtypes float16 scaling", "unrecognized arguments: --dtypes float16"),
        ("bench video --compile", "unrecognized arguments: --compile"),
        ("bench host --workloads rows.csv", "unrecognized arguments: --workloads"),
        ("bench --compile", "unrecognized arguments: --compile"),
        ("bench --into charts", "unrecognized arguments: --into"),
        ("bench --draw results.csv --rounds 3", "unrecognized arguments: --rounds"),
        ("bench --rounds 0", "--rounds: it is '0'; pass a whole number of at least 1"),
        ("bench --round-ms nan", "--round-ms: it is 'nan'"),
        ("precompile llama --for paged --page-size 0", "--page-size: it is '0'"),
        ("generate --max-new-tokens 0", "--max-new-tokens: it is '0'"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_bench_models_refuses_a_row_of_another_suite(capsys):
    assert main(["bench", "cpu", "models"]) == 1
    assert capsys.readouterr().err.startswith("foveal bench models: no row matches 'cpu'")


@pytest.mark.parametrize("link", [None, "symlink_to", "hardlink_to"])
def test_bench_never_writes_over_its_workloads(tmp_path, monkeypatch, capsys, link):
    monkeypatch.chdir(tmp_path)
    mine = tmp_path / "mine.csv"
    mine.write_text(CLEAN)
    if link:
        getattr(tmp_path / "foveal-bench.csv", link)(mine)
    message = refusal(capsys, "bench", "--workloads", mine, *([] if link else ["--csv", "mine.csv"]))
    assert "would overwrite an input; pass another --csv" in message
    assert mine.read_text() == CLEAN
