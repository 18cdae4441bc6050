"""What needs a process of its own. Nothing here looks at speed."""

import json
import subprocess
import sys

import pytest
import torch

import tokenyard
from helpers import DEVICES, ROOT, TORCHRUN, assert_close
from tokenyard import __main__ as self_check


def run(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("where", DEVICES)
def test_benchmarks_agree_with_pytorch_and_write_json(tmp_path, where):
    suites = "movement routing drop-ins layer packed lora"
    options = f"--shape 33,64,8,2,32 --device {where} --suite {suites}".split()
    options += [
        "--without",
        "torch.compile",
        "SonicMoE",
        "Liger",
        "TransformerEngine",
        "triton_kernels",
        "--json",
    ]
    done = run("-m", "benchmarks", *options, tmp_path / "out.json")
    assert done.returncode == 0, done.stderr
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert results and all(not r["untimed"] and r["operation"] in done.stdout for r in results)


def test_benchmarks_refuse_a_bad_shape():
    done = run("-m", "benchmarks", "--shape", "8,64,2,4")
    assert done.returncode == 2 and "k <= E" in done.stderr


def test_the_language_model_learns_repeats_and_follows_the_reference(tmp_path):
    def losses(*options, launcher=()):
        done = run(
            *launcher,
            "examples/train_language_model.py",
            "LICENSE",
            "--steps",
            "20",
            "--out",
            tmp_path,
            *options,
        )
        assert done.returncode == 0, done.stderr
        return json.loads((tmp_path / "losses.json").read_text())

    alone = losses()
    assert alone[-1] < 0.6 * alone[0] and (tmp_path / "training.png").stat().st_size > 0
    assert losses() == alone
    assert losses("--reference") == pytest.approx(alone, rel=2e-3)
    resumed = "--checkpoint", tmp_path / "checkpoint"
    first = losses("--steps", "10", "--mesh", "2", "2", *resumed, launcher=[*TORCHRUN, "4"])
    second = losses(*resumed, launcher=[*TORCHRUN, "2"])
    assert first + second == pytest.approx(alone, rel=2e-2)


def save_tiny_model(folder):
    import transformers

    from checkpoints import save_tokenizer

    words = sorted({*(ROOT / "LICENSE").read_text().split()})
    save_tokenizer(folder, words)
    sizes = dict(hidden_size=64, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    config = transformers.MixtralConfig(vocab_size=len(words), **sizes, num_key_value_heads=1)
    transformers.MixtralForCausalLM(config).save_pretrained(folder)


def test_the_benchmark_of_a_real_model_gives_each_ways_loss(tmp_path):
    save_tiny_model(tmp_path)
    text, out = tmp_path / "text", tmp_path / "out.json"
    text.write_text(2 * (ROOT / "LICENSE").read_text())
    options = "--ways", "eager", "fp8", "--turns=0", "--json", out
    done = run("-m", "benchmarks.pretrained", tmp_path, text, *options)
    assert done.returncode == 0, done.stderr
    stock, packed, twin = (result["loss"] for result in json.loads(out.read_text())["results"])
    assert [packed, twin] == pytest.approx([stock, stock], abs=0.01)


def test_the_examples_fine_tune_and_generate_from_packed_and_offloaded_experts(tmp_path):
    from checkpoints import eager, load

    save_tiny_model(tmp_path)
    options = "--quantize=int4", "--length=32", "--steps=12", "--learning-rate=0.01"
    options += "--expert-memory=1MiB", "--merge", "--out", tmp_path / "out"
    launcher = [] if torch.cuda.is_available() else [*TORCHRUN, "2"]
    done = run(*launcher, "examples/fine_tune.py", tmp_path, "LICENSE", *options)
    assert done.returncode == 0 and "1 blocks are fused" in done.stdout, done.stderr
    history = json.loads((tmp_path / "out" / "losses.json").read_text())
    losses = [entry["eval_loss"] for entry in history if "eval_loss" in entry]
    assert losses[-1] < losses[0] - 0.01
    assert {"losses.png", "adapter_model.safetensors"} < {p.name for p in tmp_path.glob("out/*")}
    ids = torch.arange(9)[None]
    merged, adapted = eager(tmp_path / "out" / "merged"), load(tmp_path / "out", quantize="int4")
    assert_close(merged(ids).logits, adapted(ids).logits, 2e-2)
    options = "--quantize=mxfp4", "--tokens=4", "--expert-memory=1MiB"
    done = run("examples/generate.py", tmp_path, *options)
    assert done.returncode == 0 and done.stdout.startswith("tokenyard: "), done.stderr


def test_the_self_check_passes_and_can_fail(capsys, monkeypatch):
    assert self_check._main() == 0
    assert f"tokenyard {tokenyard.__version__}" in capsys.readouterr().out
    monkeypatch.setattr(
        tokenyard, "combine", lambda *args: 1.1 * tokenyard.reference.combine(*args)
    )
    assert self_check._main() == 1
    assert "FAILED  combine" in capsys.readouterr().out


def test_an_old_torch_gets_a_plain_message():
    old = "import sys, types; sys.modules['torch'] = types.SimpleNamespace(__version__='2.1.2+cpu')"
    assert (
        "needs torch 2.10 or newer, but found 2.1.2" in run("-c", f"{old}; import tokenyard").stderr
    )


def test_the_instruction_set_can_be_chosen(monkeypatch):
    program = "import tokenyard; print(tokenyard.build_info()['cpu_isa'])"
    monkeypatch.setenv("TOKENYARD_CPU_ISA", "baseline")
    assert run("-c", program).stdout == "baseline\n"
    monkeypatch.setenv("TOKENYARD_CPU_ISA", "mmx")
    error = "\nValueError: tokenyard: TOKENYARD_CPU_ISA is 'mmx', which is unknown"
    assert error in run("-c", program).stderr
