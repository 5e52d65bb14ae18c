"""How Hugging Face's GPT-2 maps to ``GPT``."""

from typing import Any

from optim_jax.pytorch.conversion.ports import Renaming

_NAMES = {
    "transformer.wte": "tokens",
    "transformer.wpe": "positions",
    "transformer.h.*.ln_1": "blocks/*/attention_norm",
    "transformer.h.*.attn.c_attn": "blocks/*/query_key_value",
    "transformer.h.*.attn.c_proj": "blocks/*/attention_output",
    "transformer.h.*.ln_2": "blocks/*/mlp_norm",
    "transformer.h.*.mlp.c_fc": "blocks/*/mlp_hidden",
    "transformer.h.*.mlp.c_proj": "blocks/*/mlp_output",
    "transformer.ln_f": "norm",
}
_CONFIG = {
    "activation_function": ("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
}


class FromGPT2:
    """``GPT.FROM_GPT2``. That of a model also has its settings, which no weight's shape shows."""

    def __get__(self, model: Any, owner: type) -> Renaming:
        if model is None:
            return Renaming(_NAMES, _CONFIG)
        own = {"n_head": (model.blocks[0].heads,), "layer_norm_epsilon": (model.norm.epsilon,)}
        return Renaming(_NAMES, _CONFIG | own)
