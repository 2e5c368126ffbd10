"""vLLM's real MLAAttention layer, and steps for it with their results by the formula."""

from contextlib import contextmanager

import torch
import transformers
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.v1.attention.backend import CommonAttentionMetadata

PAGE, WIDTH, SCALE = 16, 8, 0.2
CPU = torch.device("cpu")
MIXED = (37, 1), (20, 4), (0, 16), (0, 40), (70, 30), (90, 17)  # (older, new) tokens, the decodes first


@contextmanager
def engine_config(folder):
    transformers.DeepseekV3Config(architectures=["DeepseekV3ForCausalLM"]).save_pretrained(folder)
    settings = {"skip_tokenizer_init": True, "enforce_eager": True, "dtype": "float32", "max_num_seqs": 64}
    config = EngineArgs(str(folder), attention_backend="CUSTOM", **settings).create_engine_config()
    torch.manual_seed(0)
    with set_current_vllm_config(config), torch.no_grad():
        yield config


class Projection(torch.nn.Linear):
    """vLLM's own linear layers need a process group."""

    quant_method = None

    def forward(self, x):
        return super().forward(x), None


def new_layer(config, name="layers.0", *, heads=4, latent=256, plain=32, rotated=64, v_dim=48, **keywords):
    expand = Projection(latent, heads * (plain + v_dim), bias=False)
    expand.weight.normal_(std=latent**-0.5)
    sizes = plain, rotated, v_dim, None, latent
    layer = MLAAttention(heads, SCALE, *sizes, expand, cache_config=config.cache_config, prefix=name, **keywords)
    layer.process_weights_after_loading()
    pool = torch.full((64, PAGE, latent + rotated), torch.nan)
    layer.kv_cache = pool.to(torch.float8_e4m3fn).view(torch.uint8) if layer.kv_cache_dtype == "fp8" else pool
    if layer.kv_cache_dtype == "fp8_ds_mla":  # these bytes are NaN in each of a record's fields
        size = layer.get_kv_cache_config(config).spec.state_content_size_bytes
        layer.kv_cache = torch.full((64, PAGE, size), 0xFF, dtype=torch.uint8)
    return layer


class Batch:
    """Requests whose older tokens are in the layer's cache."""

    def __init__(self, layer, sizes):
        self.layer, self.sizes = layer, sizes
        self.table = (torch.randperm(63) + 1)[: WIDTH * len(sizes)].view(-1, WIDTH).int()
        self.q = [torch.randn(new, layer.num_heads, layer.qk_head_dim) for _, new in sizes]
        self.tokens = [torch.randn(sum(each), layer.head_size) for each in sizes]
        every = (self.table.long()[..., None] * PAGE + torch.arange(PAGE)).flatten(1)
        self.slots = [slots[: sum(each)] for slots, each in zip(every, sizes, strict=True)]
        for (older, _), tokens, slots in zip(sizes, self.tokens, self.slots, strict=True):
            cache = layer.kv_cache, slots[:older], layer.kv_cache_dtype, layer._k_scale
            layer.impl.do_kv_cache_update(*self.split(tokens[:older]), *cache)

    def split(self, tokens):
        latents, rotated = tokens.tensor_split([self.layer.kv_lora_rank], -1)
        return latents, rotated[:, None]

    def new(self, parts):
        return torch.cat([part[-new:] for part, (_, new) in zip(parts, self.sizes, strict=True)])

    def describe(self, builder, causal=True):
        return builder.build(0, self.common(causal))

    def common(self, causal=True):
        offsets = torch.tensor([0, *(new for _, new in self.sizes)]).cumsum(0).int()
        lengths, slots = torch.tensor([*map(sum, self.sizes)]).int(), self.new(self.slots)
        sizes = len(lengths), len(slots), int(offsets.diff().max()), int(lengths.max())
        common = CommonAttentionMetadata(offsets, offsets, lengths, *sizes, self.table, slots, causal)
        common.seq_lens_cpu_upper_bound = lengths
        return common

    def run(self, config, step):
        """With three tokens of padding, as under a CUDA graph."""
        layer, name = self.layer, self.layer.layer_name
        q, tokens = (torch.cat([x, x.new_zeros(3, *x.shape[1:])]) for x in map(self.new, (self.q, self.tokens)))
        with set_forward_context({name: step}, config, slot_mapping={name: step.slot_mapping}):
            out = layer(q, *self.split(tokens), (len(q), layer.num_heads * layer.v_head_dim))
        return out[:-3].unflatten(1, (layer.num_heads, -1))

    def expected(self, causal=True, *, listed=None, sinks=None):
        """The output, and the LSE as [tokens, heads]. `listed` has bool [queries, keys] for each request."""
        layer, outs, lses = self.layer, [], []
        for index, (q, tokens) in enumerate(zip(self.q, self.tokens, strict=True)):
            latents, rotated = self.split(tokens)
            expanded = (latents @ layer.kv_b_proj.weight.T).unflatten(1, (layer.num_heads, -1))
            k, v = expanded.tensor_split([layer.qk_nope_head_dim], -1)
            k = torch.cat([k, rotated.expand(-1, layer.num_heads, -1)], -1)
            ahead = torch.arange(len(k)) > torch.arange(len(k) - len(q), len(k))[:, None]
            hidden = ahead & causal if listed is None else ~listed[index]
            scores = (SCALE * torch.einsum("qhd,khd->hqk", q, k)).masked_fill(hidden, -torch.inf)
            lse = scores.logsumexp(-1) if sinks is None else scores.logsumexp(-1).logaddexp(sinks[:, None])
            outs.append(torch.einsum("hqk,khd->qhd", (scores - lse[..., None]).exp(), v))
            lses.append(lse.T)
        return torch.cat(outs), torch.cat(lses)
