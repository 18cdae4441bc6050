"""Fine-tunes an MoE model's experts on a text file, with LoRA and transformers' Trainer.

The last tenth of the text is held out. It writes the adapter, the losses and a plot of them.
Under torchrun, it trains on several GPUs.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, Trainer, TrainingArguments

import tokenyard

HELD_OUT_WINDOWS = 16
ON_GPU = torch.cuda.is_available() and bool(tokenyard.build_info()["cuda_architectures"])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="a name such as ibm-granite/granite-3.1-1b-a400m-instruct, or a folder")
    add("text", type=Path)
    add(
        "--quantize",
        choices=["fp8", "int8", "mxfp4", "nvfp4", "int4"],
        help="pack the experts while loading",
    )
    add("--expert-memory", help="keep the experts in host memory, behind a cache such as 4GiB")
    add("--rank", type=int, default=8)
    add("--steps", type=int, default=40)
    add("--length", type=int, default=256, help="tokens in a sequence")
    add("--batch", type=int, default=2, help="sequences in a step")
    add("--learning-rate", type=float, default=5e-4)
    add("--resume", action="store_true", help="go on from the last checkpoint in --out")
    add("--merge", action="store_true", help="also write the merged model to OUT/merged")
    add("--out", type=Path, default=Path("build/fine_tune"))
    return parser.parse_args()


def split_text(args: argparse.Namespace, tokenizer: Any) -> tuple[Any, Any]:
    """Gives the sequences to train on, and those to hold out."""
    tokens = tokenizer(args.text.read_text(), verbose=False).input_ids
    starts = range(0, len(tokens) - args.length + 1, args.length)
    windows = [dict.fromkeys(["input_ids", "labels"], tokens[i : i + args.length]) for i in starts]
    if len(windows) < 2:
        raise ValueError(f"{args.text} has {len(tokens)} tokens, but needs twice --length")
    cut = len(windows) * 9 // 10
    return windows[:cut], windows[cut : cut + HELD_OUT_WINDOWS]


def adapted_model(args: argparse.Namespace) -> Any:
    # On many CPUs, PyTorch's own layers train a hundred times slower in bfloat16.
    dtype = torch.bfloat16 if ON_GPU else torch.float32
    model = tokenyard.hf.load(
        args.model, quantize=args.quantize, expert_memory=args.expert_memory, dtype=dtype
    )
    names = "experts.gate_up_proj", "experts.up_proj", "experts.down_proj"
    targets = [end for end in names if any(key.endswith(end) for key in model.state_dict())]
    config = LoraConfig(
        r=args.rank, lora_alpha=2 * args.rank, target_modules=[], target_parameters=targets
    )
    adapted = get_peft_model(model, config)
    states = list(tokenyard.hf.patch(adapted).values())
    print(", ".join(f"{states.count(state)} blocks are {state}" for state in sorted({*states})))
    return adapted


def plot(history: list[dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for key, label, style in ("loss", "training", "-"), ("eval_loss", "held out", "o-"):
        points = [(entry["step"], entry[key]) for entry in history if key in entry]
        axes.plot(*zip(*points, strict=True), style, label=label)
    axes.set(xlabel="step", ylabel="loss")
    axes.legend()
    figure.savefig(path)


def main() -> None:
    args = parse_arguments()
    torch.manual_seed(0)
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
        training, held_out = split_text(args, tokenizer)
        model = adapted_model(args)
    except (MemoryError, OSError, ValueError) as error:
        raise SystemExit(f"cannot fine-tune {args.model}: {error}") from None
    settings = TrainingArguments(
        output_dir=str(args.out),
        max_steps=args.steps,
        per_device_train_batch_size=args.batch,
        per_device_eval_batch_size=args.batch,
        learning_rate=args.learning_rate,
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": False},
        eval_strategy="steps",
        eval_steps=max(args.steps // 4, 1),
        eval_on_start=True,
        prediction_loss_only=True,
        label_names=["labels"],
        logging_steps=1,
        save_steps=max(args.steps // 4, 1),
        save_total_limit=1,
        ddp_find_unused_parameters=False,
        report_to="none",
        use_cpu=not ON_GPU,
    )
    trainer = Trainer(model, settings, train_dataset=training, eval_dataset=held_out)
    trainer.train(resume_from_checkpoint=args.resume)
    if not trainer.is_world_process_zero():
        return
    model.save_pretrained(args.out)
    tokenizer.save_pretrained(args.out)
    if args.merge:
        # The unpacked weights may not fit the GPU.
        model.cpu().merge_and_unload().save_pretrained(args.out / "merged")
        tokenizer.save_pretrained(args.out / "merged")
    history = trainer.state.log_history
    (args.out / "losses.json").write_text(json.dumps(history))
    plot(history, args.out / "losses.png")
    losses = [entry["eval_loss"] for entry in history if "eval_loss" in entry]
    print(f"The held-out loss went from {losses[0]:.3f} to {losses[-1]:.3f}. See {args.out}.")


if __name__ == "__main__":
    main()
