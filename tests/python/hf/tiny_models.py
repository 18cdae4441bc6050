"""Tiny random models of every transformers architecture that has an experts back end.

Expert weights are large, so that clamps bite, and no bias is zero. With the stock initialisation, a
back end that ignored either would pass.
"""

import dataclasses
import importlib
import importlib.util
from pathlib import Path

import torch

VOCAB = 64
# Each key is passed only to the configs that have such a field.
SMALL = dict(
    vocab_size=VOCAB,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
    use_cache=False,
    max_position_embeddings=64,
    hidden_size=32,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    head_dim=16,
    intermediate_size=24,
    moe_intermediate_size=24,
    dense_intermediate_size=24,
    shared_intermediate_size=24,
    shared_expert_intermediate_size=24,
    moe_shared_expert_intermediate_size=24,
    num_experts=8,
    num_local_experts=8,
    n_routed_experts=8,
    moe_num_experts=8,
    n_shared_experts=1,
    num_experts_per_tok=2,
    num_experts_per_token=2,
    top_k_experts=2,
    moe_k=2,
    moe_topk=2,
    n_group=2,
    num_expert_group=2,
    topk_group=1,
    first_k_dense_replace=1,
    num_dense_layers=1,
    kv_lora_rank=16,
    q_lora_rank=16,
    qk_rope_head_dim=8,
    qk_nope_head_dim=8,
    v_head_dim=16,
    index_topk=8,
    index_head_dim=16,
    index_n_heads=2,
    linear_head_dim=16,
    linear_num_heads=2,
    linear_key_head_dim=16,
    linear_value_head_dim=16,
    linear_num_key_heads=2,
    linear_num_value_heads=2,
    use_mamba_kernels=False,
    mamba_d_state=8,
)
SPARSE = dict(mlp_layer_types=["dense", "sparse"])
HYBRID = dict(layer_types=["linear_attention", "full_attention"])
MLA = dict(head_dim=8)
SLIDING = dict(swa_num_attention_heads=2, swa_num_key_value_heads=2, swa_head_dim=16, rel_extent=16)


def mrope(*section):
    return dict(
        rope_parameters=dict(rope_type="default", rope_theta=1e4, mrope_section=list(section))
    )


ARCHS = {  # transformers.models.<name>: (class, config overrides)
    "afmoe": ("AfmoeForCausalLM", {}),
    "aria": ("AriaTextForCausalLM", {}),
    "axk1": ("AXK1ForCausalLM", MLA),
    "axk2": ("AXK2ForCausalLM", MLA),
    "bailing_hybrid": ("BailingHybridForCausalLM", dict(HYBRID, **MLA)),
    "beam": ("BeamForCausalLM", SPARSE),
    "cohere2_moe": ("Cohere2MoeForCausalLM", {}),
    "deepseek_ocr2": ("DeepseekOcr2TextModel", SPARSE),
    "deepseek_v2": ("DeepseekV2ForCausalLM", dict(MLA, topk_method="group_limited_greedy")),
    "deepseek_v3": ("DeepseekV3ForCausalLM", MLA),
    "deepseek_v32": ("DeepseekV32ForCausalLM", MLA),
    "deepseek_v4": (
        "DeepseekV4ForCausalLM",
        dict(
            num_key_value_heads=1,
            o_groups=2,
            o_lora_rank=8,
            partial_rotary_factor=0.5,
            mlp_layer_types=["hash_moe", "moe"],
        ),
    ),
    "diffusion_gemma": ("DiffusionGemmaEncoderTextModel", {}),
    "dots1": ("Dots1ForCausalLM", {}),
    "dots3_note": ("Dots3NoteTextModel", MLA),
    "ergo": ("ErgoForCausalLM", {}),
    "ernie4_5_moe": ("Ernie4_5_MoeForCausalLM", {}),
    "ernie4_5_vl_moe": (
        "Ernie4_5_VLMoeTextModel",
        dict(mrope(3, 3, 2), moe_intermediate_size=[24, 16]),
    ),
    "exaone_moe": ("ExaoneMoeForCausalLM", {}),
    "flex_olmo": ("FlexOlmoForCausalLM", {}),
    "flint": ("FlintForCausalLM", dict(mlp_only_layers=[0])),
    "gemma4": (
        "Gemma4ForCausalLM",
        dict(
            enable_moe_block=True, vocab_size_per_layer_input=VOCAB, hidden_size_per_layer_input=8
        ),
    ),
    "glm4_moe": ("Glm4MoeForCausalLM", {}),
    "glm4_moe_lite": ("Glm4MoeLiteForCausalLM", MLA),
    "glm4v_moe": ("Glm4vMoeTextModel", mrope(2, 1, 1)),
    "glm5_next": ("Glm5NextTextModel", dict(SPARSE, qk_rope_head_dim=0, index_kpool=4)),
    "glm_moe_dsa": ("GlmMoeDsaForCausalLM", MLA),
    "gpt_oss": ("GptOssForCausalLM", {}),
    "granitemoe": ("GraniteMoeForCausalLM", {}),
    "granitemoe_swa": ("GraniteMoeSWAForCausalLM", {}),
    "granitemoehybrid": (
        "GraniteMoeHybridForCausalLM",
        dict(HYBRID, mamba_n_heads=4, mamba_chunk_size=8),
    ),
    "granitemoeshared": ("GraniteMoeSharedForCausalLM", {}),
    "hunyuan_v1_moe": ("HunYuanMoEV1ForCausalLM", {}),
    "hy_v3": ("HYV3ForCausalLM", {}),
    "hy_v4": ("HYV4ForCausalLM", MLA),
    "hy_v4_vl": ("HYV4VLTextModel", dict(MLA, **mrope(2, 1, 1))),
    "inkling": ("InklingForCausalLM", SLIDING),
    "inkling2": ("Inkling2ForCausalLM", SLIDING),
    "inkling2_loop": ("Inkling2LoopForCausalLM", SLIDING),
    "jamba": ("JambaForCausalLM", dict(attn_layer_period=2, attn_layer_offset=1)),
    "kimi_linear": ("KimiLinearForCausalLM", dict(HYBRID, **MLA)),
    "kolibri1": ("Kolibri1ForCausalLM", {}),
    "kolibri1_1": ("Kolibri1_1ForCausalLM", dict(index_num_heads=1, mlp_only_layers=[0])),
    "laguna": ("LagunaForCausalLM", {}),
    "lara_mini": ("LaraMiniForCausalLM", {}),
    "lfm2_moe": ("Lfm2MoeForCausalLM", dict(layer_types=["conv", "full_attention"])),
    "longcat_flash": (
        "LongcatFlashForCausalLM",
        dict(MLA, num_layers=1, ffn_hidden_size=24, expert_ffn_hidden_size=24, zero_expert_num=2),
    ),
    "mellum": ("MellumForCausalLM", {}),
    "mimo_v2_flash": ("MiMoV2FlashForCausalLM", dict(num_key_value_heads=1, head_dim=24)),
    "minicpm5_moe": ("MiniCPM5MoeForCausalLM", {}),
    "minimax": ("MiniMaxForCausalLM", {}),
    "minimax_m2": ("MiniMaxM2ForCausalLM", {}),
    "minimax_m3_vl": ("MiniMaxM3VLForCausalLM", dict(rotary_dim=8)),
    "mistral4": ("Mistral4ForCausalLM", {}),
    "mistral_large4": ("MistralLarge4TextModel", {}),
    "mixtral": ("MixtralForCausalLM", {}),
    "muse_spark": ("MuseSparkTextModel", dict(moe_hidden_size=16)),
    "nemotron_h": (
        "NemotronHForCausalLM",
        dict(mamba_num_heads=4, mamba_head_dim=16, ssm_state_size=8, n_groups=1, chunk_size=8),
    ),
    "olmoe": ("OlmoeForCausalLM", {}),
    "openai_privacy_filter": ("OpenAIPrivacyFilterModel", {}),
    "phimoe": ("PhimoeForCausalLM", {}),
    "qwen2_moe": ("Qwen2MoeForCausalLM", {}),
    "qwen3_5_moe": ("Qwen3_5MoeForCausalLM", HYBRID),
    "qwen3_moe": ("Qwen3MoeForCausalLM", {}),
    "qwen3_next": ("Qwen3NextForCausalLM", HYBRID),
    "qwen3_omni_moe": ("Qwen3OmniMoeThinkerTextModel", mrope(4, 2, 2)),
    "qwen3_vl_moe": ("Qwen3VLMoeTextModel", mrope(4, 2, 2)),
    "qwen4_exp": (
        "Qwen4ExpForCausalLM",
        dict(hc_lowrank=8, ple_embed_dim=32, ngram_vocab_size_base=64),
    ),
    "qwen4_moe": ("Qwen4MoeForCausalLM", HYBRID),
    "solar_open": ("SolarOpenForCausalLM", {}),
    "step3p7": ("Step3p7TextModel", dict(SPARSE, sliding_window=8)),
    "unlimited_ocr": ("UnlimitedOcrTextModel", SPARSE),
    "zaya": ("ZayaForCausalLM", dict(num_experts_per_tok=1, router_hidden_size=16)),
}


def installed():
    """The architectures of this transformers whose experts have the hook."""
    models = Path(importlib.util.find_spec("transformers").origin).parent / "models"
    sources = models.glob("*/modeling_*.py")
    return sorted(
        {p.parent.name for p in sources if b"@use_experts_implementation" in p.read_bytes()}
    )


def experts_modules(model):
    """The modules that dispatch through ALL_EXPERTS_FUNCTIONS."""
    return [m for m in model.modules() if hasattr(m, "is_concatenated")]


def build(name, experts_implementation="eager", **overrides):
    cls_name, special = ARCHS[name]
    cls = getattr(importlib.import_module(f"transformers.models.{name}.modeling_{name}"), cls_name)
    fields = {f.name for f in dataclasses.fields(cls.config_class)}
    kwargs = {k: v for k, v in {**SMALL, **special}.items() if k in fields}
    config = cls.config_class(**{**kwargs, **overrides})
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = cls._from_config(
            config, experts_implementation=experts_implementation, attn_implementation="eager"
        )
        assert experts_modules(model), f"{name}: no MoE layer"
        for module in experts_modules(model):
            for key, p in module.named_parameters():
                p.normal_(std=0.05 if key.startswith("down_proj") else 1.0)
        for key, t in model.state_dict().items():
            if key.endswith(("e_score_correction_bias", "expert_bias")):
                t.normal_(std=0.02)
            elif key.endswith("tid2eid"):  # a hash router's table
                t.random_(8)
            elif key.endswith(("gate.weight", "router.weight")) and not t.any():  # all ties
                t.normal_(std=0.02)
    return model.eval()


def forward(model, batch=2, length=9):
    ids = torch.randint(3, VOCAB, (batch, length), generator=torch.Generator().manual_seed(1))
    return model(input_ids=ids.to(model.device), use_cache=False)[0]
