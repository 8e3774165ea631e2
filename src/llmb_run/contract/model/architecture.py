"""The settings of llmb-run's decoder, read from a transformers configuration.

Each key is used, refused, known not to affect training, or reported as unknown.
"""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

from llmb_run.contract.errors import UserError, suggest
from llmb_run.contract.files import Json
from llmb_run.contract.model.shape import ConfigKeys, Shape

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe", "gpt2")
_GELUS = {"gelu": "none", "gelu_new": "tanh", "gelu_pytorch_tanh": "tanh"}
_UNSUPPORTED = "changes the computation, and llmb-run does not support it."
# Keys that do not affect training: those for loading, generation and other heads, and those that
# matter only together with a key that is checked.
INERT_KEY = re.compile(
    r"_.*|.*_token_id|summary_.*|transformers[._].*|(torch_)?dtype|architectures|use_cache"
    r"|task_specific_params|id2label|label2id|n_ctx|pretraining_tp|is_llama_config|unsloth_.*"
    r"|router_aux_loss_coef|gradient_checkpointing|output_(past|attentions|hidden_states)"
)
# Keys that a family does not read, with the values at which they have no effect. Null always has
# none.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "add_cross_attention": (False,),
    "attention_multiplier": (),
    "attn_logit_softcapping": (),
    "auto_map": (),
    "clip_qkv": (),
    "decoder_sparse_step": (1,),
    "embedding_multiplier": (1,),
    "final_logit_softcapping": (),
    "first_k_dense_replace": (0,),
    "is_causal": (True,),
    "kv_lora_rank": (),
    "logits_scaling": (1,),
    "mlp_only_layers": ([],),
    "moe_intermediate_size": (),
    "n_routed_experts": (0,),
    "n_shared_experts": (0,),
    "num_experts": (0,),
    "num_experts_per_tok": (0,),
    "num_local_experts": (0,),
    "num_nextn_predict_layers": (0,),
    "output_router_logits": (False,),
    "partial_rotary_factor": (1,),
    "per_layer_config": ({},),
    "pruned_heads": ({},),
    "quantization_config": (),
    "reorder_and_upcast_attn": (False,),
    "residual_multiplier": (1,),
    "rope_interleaved": (False,),
    "router_jitter_noise": (0,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "scale_attn_weights": (True,),
    "shared_expert_intermediate_size": (0,),
    "sliding_window": (),
    "use_qk_norm": (False,),
}


@dataclass(frozen=True)
class Rope:
    """Rotary position embeddings, and how they are scaled for long sequences."""

    theta: float
    # default, linear, llama3 or yarn
    kind: str = "default"
    factor: float = 1.0
    original_positions: int = 0
    # Channels that rotate fewer than `min_turns` times over the original positions are scaled
    # fully, and those that rotate more than `max_turns` times are not scaled.
    min_turns: float = 0.0
    max_turns: float = 0.0
    # The factor on the cosine and the sine.
    amplitude: float = 1.0


@dataclass(frozen=True)
class Architecture:
    """A decoder's shape, and the other settings that affect its loss."""

    shape: Shape
    norm_eps: float
    initializer_range: float
    # None for GPT.
    rope: Rope | None = None
    # torch's name for the approximation of GPT's GELU.
    gelu: str = "none"
    attention_dropout: float = 0.0
    residual_dropout: float = 0.0
    embedding_dropout: float = 0.0
    # Whether a token's routing weights are normalised to add up to 1.
    normalises_routing: bool = False
    # The size of the sliding window, or 0 if there is none.
    window: int = 0
    # The length that the model was made for. 0 if it is not given.
    positions: int = 0
    unknown_keys: tuple[str, ...] = field(default=(), compare=False)

    @classmethod
    def of(cls, config: Json) -> "Architecture":
        """Read a configuration. Raise UserError naming each invalid or unsupported key."""
        keys = ConfigKeys(config)
        family = keys.value("model_type")
        if family not in FAMILIES:
            found = f"={family} is not supported" if "model_type" in keys else " is missing"
            hint = suggest(str(family), FAMILIES)
            raise UserError(f"model_type{found}.{hint} Use one of {', '.join(FAMILIES)}.")
        shape = Shape.read(keys)
        if not keys.problems:
            _check_shape(keys, shape)
        architecture = _gpt(keys, shape) if shape.is_gpt else _llama(keys, shape, family)
        unknown = []
        for key in keys.unread():
            if key == "norm_eps":  # ignoring it would silently change the model
                name = "layer_norm_epsilon" if shape.is_gpt else "rms_norm_eps"
                keys.refuse(key, f"is not a key of transformers. Use {name}.")
            elif key in _NEUTRAL and config[key] not in (None, *_NEUTRAL[key]):
                keys.refuse(key, f"{_UNSUPPORTED} Remove it to train a plain {family}.")
            elif key not in _NEUTRAL and not INERT_KEY.fullmatch(str(key)):
                unknown.append(str(key))
        keys.check()
        return replace(architecture, unknown_keys=tuple(unknown))


def _check_shape(keys: ConfigKeys, shape: Shape) -> None:
    if shape.heads % shape.kv_heads:
        keys.problems.append(
            f"num_key_value_heads={shape.kv_heads} must divide the {shape.heads} heads."
        )
    if not shape.head_dim and shape.hidden % shape.heads:
        name = "n_head" if "n_head" in keys else "num_attention_heads"
        keys.refuse(name, f"must divide the hidden size of {shape.hidden}.")
    elif not shape.is_gpt and shape.head_size % 2:
        keys.problems.append(
            f"head_dim={shape.head_size} must be even, since RoPE rotates pairs of channels."
        )
    if shape.active_experts > shape.experts:
        keys.problems.append(
            f"num_experts_per_tok={shape.active_experts} is more than the {shape.experts} experts."
        )


def _gpt(keys: ConfigKeys, shape: Shape) -> Architecture:
    activation = str(keys.value("activation_function", default="gelu_new"))
    if activation not in _GELUS:
        keys.refuse("activation_function", f"{_UNSUPPORTED} Use {', '.join(_GELUS)}.")
    return Architecture(
        shape,
        norm_eps=keys.number("layer_norm_epsilon", default=1e-5),
        initializer_range=keys.number("initializer_range", default=0.02),
        gelu=_GELUS.get(activation, "none"),
        attention_dropout=keys.number("attn_pdrop", default=0.1, below=1),
        residual_dropout=keys.number("resid_pdrop", default=0.1, below=1),
        embedding_dropout=keys.number("embd_pdrop", default=0.1, below=1),
        positions=shape.positions,
    )


def _llama(keys: ConfigKeys, shape: Shape, family: str) -> Architecture:
    """Read the configuration of any family that is derived from Llama."""
    is_mixtral = family == "mixtral"
    if keys.value("hidden_act", default="silu") not in ("silu", "swish"):
        keys.refuse("hidden_act", f"{_UNSUPPORTED} Use silu.")
    if family == "qwen3_moe":
        keys.value("intermediate_size")  # only for dense layers, which are not supported
    positions = keys.count("max_position_embeddings", default=0, most=2**31)
    return Architecture(
        shape,
        norm_eps=keys.number("rms_norm_eps", default=1e-5 if is_mixtral else 1e-6),
        initializer_range=keys.number("initializer_range", default=0.02),
        rope=_rope(keys, 1e6 if is_mixtral else 1e4, positions),
        attention_dropout=keys.number("attention_dropout", default=0.0, below=1),
        normalises_routing=is_mixtral or (family == "qwen3_moe" and keys.flag("norm_topk_prob")),
        window=_window(keys, shape, family),
        positions=positions,
    )


def _window(keys: ConfigKeys, shape: Shape, family: str) -> int:
    """Return the size of the sliding window, or 0 if no layer has one."""
    kinds = keys.value("layer_types") or []
    known = ("full_attention", "sliding_attention") if "qwen" in family else ("full_attention",)
    if not isinstance(kinds, list) or any(kind not in known for kind in kinds):
        keys.refuse("layer_types", f"{_UNSUPPORTED} Remove it to train a plain {family}.")
        return 0
    if family == "llama":
        return 0
    has_default = "sliding_window" not in keys and family != "mixtral"
    window = keys.count("sliding_window", default=4096 if has_default else 0, most=2**31)
    if "qwen" not in family:
        return window
    first_sliding = keys.value("max_window_layers", default=28)
    if family == "qwen3_moe":
        slides = True
    elif kinds:
        slides = "sliding_attention" in kinds
    else:
        slides = not isinstance(first_sliding, int) or first_sliding < shape.layers
    return window if keys.flag("use_sliding_window") and slides else 0


def _rope(outer: ConfigKeys, default_theta: float, positions: int) -> Rope:
    """Read `rope_theta` and `rope_scaling` (transformers 4), or `rope_parameters` (5)."""
    outer.value("rope_parameters")
    name = "rope_scaling" if outer.value("rope_scaling") else "rope_parameters"
    theta = outer.number("rope_theta", default=default_theta)
    section = outer.value(name) or {}
    if not isinstance(section, dict):
        outer.refuse(name, "must be a mapping.")
        return Rope(theta)
    keys = ConfigKeys(section, f"{name}.")
    rope = _scaled(keys, Rope(keys.number("rope_theta", default=theta)), positions)
    if not keys.problems:
        for key in keys.unread():
            if section[key] not in (None, *_NEUTRAL.get(key, ())):
                keys.refuse(key, f"{_UNSUPPORTED} Remove it.")
        if rope.theta <= 1:
            outer.problems.append(f"rope_theta={rope.theta:g} must be above 1.")
        if rope.factor == 0 or (rope.original_positions and rope.min_turns >= rope.max_turns):
            outer.refuse(name, "needs a factor above 0, and its low frequency below its high one.")
    outer.problems += keys.problems
    return rope


def _scaled(keys: ConfigKeys, rope: Rope, positions: int) -> Rope:
    kind = keys.value("rope_type", "type") or ("llama3" if "low_freq_factor" in keys else "default")
    if kind == "default":
        return rope
    if kind not in ("linear", "llama3", "yarn"):
        name = "rope_type" if "rope_type" in keys else "type"
        keys.refuse(name, f"{_UNSUPPORTED} Use default, linear, llama3 or yarn.")
        return rope
    rope = replace(rope, kind=kind, factor=keys.number("factor"))
    if kind == "linear":
        return rope
    original = keys.count("original_max_position_embeddings", default=positions or None)
    if kind == "llama3":
        fewest = keys.number("low_freq_factor")
        most = keys.number("high_freq_factor")
        return replace(rope, original_positions=original, min_turns=fewest, max_turns=most)
    return replace(
        rope,
        original_positions=original,
        min_turns=keys.number("beta_slow", default=1.0) or 1.0,
        max_turns=keys.number("beta_fast", default=32.0) or 32.0,
        amplitude=keys.number("attention_factor", default=1 + 0.1 * math.log(max(rope.factor, 1))),
    )
