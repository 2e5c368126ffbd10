import re
import subprocess
import sys

import pytest
import torch

import foveal
from foveal.__main__ import main


def test_info_describes_the_machine(capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert f"foveal {foveal.__version__}" in printed
    assert foveal._core.describe_machine().strip() in printed


@pytest.mark.parametrize("command", ["info", "generate", "precompile", "bench", "check"])
def test_each_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: foveal {command}" in capsys.readouterr().out


def test_check_works_without_torch():
    program = "import sys; sys.modules['torch'] = None; from foveal.__main__ import main; sys.exit(main(['check']))"
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "torch is not installed" in printed
    assert re.search(r"\n(\d+) of \1 passed\n$", printed)


def test_a_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SystemExit, match="1"):
        main(["generate"])
    assert capsys.readouterr().err == "foveal generate needs transformers: pip install transformers\n"


def test_generate_streams_the_greedy_text_of_a_folder(tmp_path, capsys):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate("abcdefgh")}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, eos_token_id=None, **sizes))
    tokenizer.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    expected = tokenizer.decode(model.generate(torch.tensor([[1, 2]]), max_new_tokens=5, do_sample=False)[0, 2:])

    assert main(["generate", "b c", "--model", str(tmp_path), "--max-new-tokens", "5", "--backend", "cpu"]) == 0
    printed = capsys.readouterr()
    assert printed.out == f"> b c\n{expected}\n"
    assert re.search(r", fused, float32 on cpu: 5 tokens, [\d.]+ tokens per second", printed.err)


def test_generate_says_in_one_line_that_it_has_no_model(tmp_path, capsys):
    pytest.importorskip("transformers")
    assert main(["generate", "--model", str(tmp_path / "absent")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Could not load")
