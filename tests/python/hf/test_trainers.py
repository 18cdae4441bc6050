"""TRL's trainers on a packed model. Run as a program, this file trains on several ranks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers

from checkpoints import adapted, int4_pair, load, lora_config, packed_in, save_tokenizer
from helpers import TORCHRUN

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

WORDS = [f"w{number}" for number in range(64)]
TEXTS = [" ".join(WORDS[first : first + 6]) for first in range(1, 49, 3)]
TRAINERS = {
    "SFT": (dict(text=TEXTS), {}, {}),
    "DPO": (dict(prompt=[f"{t} " for t in TEXTS], chosen=TEXTS[::-1], rejected=TEXTS), {}, {}),
    "GRPO": (
        dict(prompt=TEXTS),
        dict(num_generations=2, max_completion_length=4),
        dict(reward_funcs=lambda completions, **_: [sum(map(ord, c)) / 99 for c in completions]),
    ),
}


def trainer_of(kind, model, folder, peft_config=None, **settings):
    columns, own_settings, arguments = TRAINERS[kind]
    defaults = dict(
        output_dir=folder / "run",
        max_steps=2,
        per_device_train_batch_size=2,
        learning_rate=0.01,
        logging_steps=1,
        report_to="none",
        bf16=False,
        use_cpu=True,
    )
    return getattr(trl, f"{kind}Trainer")(
        model,
        args=getattr(trl, f"{kind}Config")(**defaults | own_settings | settings),
        train_dataset=datasets.Dataset.from_dict(columns),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder / "packed"),
        peft_config=peft_config,
        **arguments,
    )


@pytest.fixture
def folder(tmp_path):
    int4_pair(tmp_path)
    save_tokenizer(tmp_path / "packed", WORDS)
    return tmp_path


@pytest.mark.parametrize("start", ["peft_config", "trained adapter"])
@pytest.mark.parametrize("kind", TRAINERS)
def test_it_takes_two_steps(folder, kind, start):
    model, config = load(folder / "packed"), lora_config(task_type="CAUSAL_LM")
    if start == "trained adapter":
        adapted(load(folder / "packed"), config).save_pretrained(folder / "adapter")
        model = peft.PeftModel.from_pretrained(model, folder / "adapter", is_trainable=True)
    trainer = trainer_of(kind, model, folder, config if start == "peft_config" else None)
    before = {p: p.detach().clone() for p in trainer.model.parameters() if p.requires_grad}
    assert trainer.train().global_step == 2 and len(packed_in(trainer.model)) == 4
    assert len(before) == 8
    assert all(p.isfinite().all() and not torch.equal(p, old) for p, old in before.items())


def train_and_resume(folder):
    losses = []
    for checkpoint in None, str(folder / "run" / "checkpoint-2"):
        transformers.set_seed(0)
        config = lora_config(task_type="CAUSAL_LM")
        trainer = trainer_of(
            "SFT", load(folder / "packed"), folder, config, max_steps=4, save_steps=2
        )
        trainer.train(checkpoint)
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
        losses.append([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
    (folder / f"losses-{trainer.args.process_index}.json").write_text(json.dumps(losses))


def test_two_ranks_resume_with_the_same_losses(folder):
    command = sys.executable, *TORCHRUN, "2", __file__, folder
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | paths)
    assert done.returncode == 0, done.stderr
    for rank in 0, 1:
        straight, resumed = json.loads((folder / f"losses-{rank}.json").read_text())
        assert len(straight) == 4 and resumed == straight


if __name__ == "__main__":
    train_and_resume(Path(sys.argv[1]))
