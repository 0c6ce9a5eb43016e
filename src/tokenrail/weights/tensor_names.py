"""What transformers and GGUF call a decoder's tensors, by the role that each has."""

from typing import NamedTuple

from tokenrail.weights.architectures import Architecture

# Each role's name in transformers and in GGUF. That of a norm or a linear layer lacks `.weight`.
_OUTSIDE_LAYERS = {
    "embedding": ("model.embed_tokens", "token_embd"),
    "final_norm": ("model.norm", "output_norm"),
    "head": ("lm_head", "output"),
    "layer_embeddings": ("model.embed_tokens_per_layer", "per_layer_token_embd"),
    "layer_projection": ("model.per_layer_model_projection", "per_layer_model_proj"),
    "layer_projection_norm": ("model.per_layer_projection_norm", "per_layer_proj_norm"),
}
_IN_A_LAYER = {
    "mixer_norm": ("input_layernorm", "attn_norm"),
    "after_mixer_norm": ("post_attention_layernorm", "post_attention_norm"),
    "mlp_norm": ("post_attention_layernorm", "ffn_norm"),
    "after_mlp_norm": ("post_feedforward_layernorm", "post_ffw_norm"),
    # Attention
    "query": ("self_attn.q_proj", "attn_q"),
    "key": ("self_attn.k_proj", "attn_k"),
    "value": ("self_attn.v_proj", "attn_v"),
    "query_key_value": ("self_attn.qkv_proj", "attn_qkv"),
    "output": ("self_attn.o_proj", "attn_output"),
    "query_norm": ("self_attn.q_norm", "attn_q_norm"),
    "key_norm": ("self_attn.k_norm", "attn_k_norm"),
    "sinks": ("self_attn.sinks", "attn_sinks.weight"),
    # Short convolutions
    "convolution_input": ("conv.in_proj", "shortconv.in_proj"),
    "convolution": ("conv.conv", "shortconv.conv"),
    "convolution_output": ("conv.out_proj", "shortconv.out_proj"),
    # The gated delta rule. Some GGUF files join its matrices in pairs.
    "delta_input": ("linear_attn.in_proj_qkv", "attn_qkv"),
    "delta_gate": ("linear_attn.in_proj_z", "attn_gate"),
    "delta_input_and_gate": ("linear_attn.in_proj_qkv_z", "attn_qkv_gate"),
    "beta": ("linear_attn.in_proj_b", "ssm_beta"),
    "alpha": ("linear_attn.in_proj_a", "ssm_alpha"),
    "beta_and_alpha": ("linear_attn.in_proj_b_a", "ssm_beta_alpha"),
    "delta_convolution": ("linear_attn.conv1d", "ssm_conv1d"),
    "decay_rates": ("linear_attn.A_log", "ssm_a"),
    "decay_bias": ("linear_attn.dt_bias", "ssm_dt.bias"),
    "delta_norm": ("linear_attn.norm", "ssm_norm"),
    "delta_output": ("linear_attn.out_proj", "ssm_out"),
    # The MLP
    "gate": ("mlp.gate_proj", "ffn_gate"),
    "up": ("mlp.up_proj", "ffn_up"),
    "gate_and_up": ("mlp.gate_up_proj", "ffn_gate_up"),
    "down": ("mlp.down_proj", "ffn_down"),
    # Experts. Each loader knows the names that begin with that of `experts`.
    "router": ("mlp.gate", "ffn_gate_inp"),
    "experts": ("mlp.experts", "ffn"),
    "expert_biases": ("feed_forward.expert_bias", "exp_probs_b.bias"),
    "shared_router": ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    "shared_gate": ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    "shared_up": ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    "shared_down": ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    # Gemma 4's
    "router_scale": ("router.scale", "ffn_gate_inp.scale"),
    "expert_factors": ("router.per_expert_scale", "ffn_down_exps.scale"),
    "experts_norm": ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    "after_dense_norm": ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
    "after_experts_norm": ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    "layer_input_gate": ("per_layer_input_gate", "inp_gate"),
    "layer_input_output": ("per_layer_projection", "proj"),
    "layer_input_norm": ("post_per_layer_input_norm", "post_norm"),
    "output_scale": ("layer_scalar", "layer_output_scale.weight"),
}


class Names(NamedTuple):
    """The names of one architecture's tensors, in one of the two formats."""

    traits: Architecture
    is_gguf: bool

    def of_model(self) -> dict[str, str]:
        return self._named(_OUTSIDE_LAYERS, "")

    def of_layer(self, index: int) -> dict[str, str]:
        return self._named(_IN_A_LAYER, f"{'blk' if self.is_gguf else 'model.layers'}.{index}.")

    def _named(self, usual: dict[str, tuple[str, str]], prefix: str) -> dict[str, str]:
        own = self.traits.gguf_names if self.is_gguf else self.traits.names
        return {role: prefix + own.get(role, both[self.is_gguf]) for role, both in usual.items()}
