"""Each dialect reads what its makers' own decoder does, and refuses settings that it lacks."""

import pytest
import torch
from safetensors.torch import load_file

from checkpoints import DIALECTS, INT4, compressed
from helpers import DATA, assert_close
from tokenyard.hf._dialects import dialect_of
from tokenyard.hf._dialects.dialect import Stored

ROUNDED = dict(quant_method="auto-round", bits=4, group_size=32, sym=False)
CASES = [
    *DIALECTS.items(),
    ("gptq", ROUNDED | dict(packing_format="auto_round:auto_gptq")),
    ("gptq v2", ROUNDED | dict(packing_format="auto_round")),
    ("awq", ROUNDED | dict(packing_format="auto_round:auto_awq")),
    ("int4", ROUNDED | dict(packing_format="auto_round:llm_compressor")),
    ("gptq 8", ROUNDED | dict(extra_config={"m": dict(bits=8, sym=True)})),
    ("gptq 8", DIALECTS["gptq"] | dict(dynamic={"-:x": {}, "+:m$": dict(bits=8, sym=True)})),
    ("awq", dict(quant_method="AWQ", w_bit=4, q_group_size=32, version="GEMM")),
    ("modelopt", dict(quantization=dict(quant_algo="W4A16_NVFP4", group_size=16))),
    ("modelopt", dict(quant_algo="MIXED_PRECISION", quantized_layers={"m": DIALECTS["modelopt"]})),
]


@pytest.mark.parametrize(("case", "config"), CASES)
def test_it_reads_what_the_makers_do_and_writes_the_same_back(case, config):
    """tools/decode_with_makers.py made these tensors."""
    dialect, tensors = dialect_of(config), load_file(DATA / "makers.safetensors")
    keys = {
        role: key
        for role, endings in dialect.endings().items()
        for ending in endings
        if (key := f"{case}/{'.weight' * (not ending.startswith('.'))}{ending}") in tensors
    }
    stored = Stored("m.weight", keys, {role: tensors[key] for role, key in keys.items()})
    scheme = dialect.scheme("m", stored)
    weight, values = dialect.read(scheme, stored), tensors[f"{case}/values"]
    assert not stored.unread
    if case == "nvfp4":  # Its makers divide by the global scale, and round to bfloat16.
        assert_close(weight.dequantize(torch.float32)[0], values, 4e-3)
    else:
        assert torch.equal(weight.dequantize(torch.float32)[0], values.float())
    for role, tensor in dialect.write(scheme, weight, stored.tensors).items():
        assert torch.equal(tensor.flatten().float(), stored.tensors[role].flatten().float())


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (dict(quant_method="bitsandbytes"), "'bitsandbytes'"),
        (dict(quant_method="gguf"), "'gguf'"),
        (dict(quant_method="fp8", fmt="e5m2"), "fmt='e5m2'"),
        (dict(quant_method="fp8", weight_block_size=[128]), "weight_block_size"),
        (DIALECTS["gptq"] | dict(bits=3), "bits=3"),
        (DIALECTS["gptq"] | dict(bits=8), "sym=False"),
        (DIALECTS["gptq"] | dict(dynamic={"+:.*": dict(bits=2)}), "bits=2"),
        (DIALECTS["gptq"] | dict(checkpoint_format="marlin"), "marlin"),
        (DIALECTS["awq"] | dict(version="gemv"), "gemv"),
        (ROUNDED | dict(packing_format="gguf:q4_0"), "packing_format"),
        (ROUNDED | dict(data_type="mx_fp"), "data_type"),
        (dict(quant_method="modelopt", quant_algo="W4A8_AWQ"), "W4A8_AWQ"),
        (compressed("marlin-24", **INT4), "marlin-24"),
        (compressed("pack-quantized", **INT4 | dict(num_bits=2)), "int2"),
        (DIALECTS["int4"] | dict(transform_config={"config_groups": 1}), "transform_config"),
        (DIALECTS["int4"] | dict(sparsity_config={"format": "sparse-24"}), "sparsity_config"),
    ],
)
def test_a_setting_that_we_lack_is_named(config, words):
    with pytest.raises(ValueError, match=words):
        dialect_of(config)
