#include "problems.h"

#include <array>

#include "core/lower.h"
#include "cuda/families.h"
#include "cuda/kernels/merge/plan.h"
#include "cuda/kernels/prepare/plan.h"

namespace foveal::compile_check {

using enum Storage;
using enum DType;

struct Call {
  static constexpr std::uintptr_t kSpacing = std::uintptr_t{1} << 36;

  const Problem& p;
  Tensors tensors{};
  Options options{};
  KVCache cache{};
  std::uintptr_t last_address = 0;

  // Each tensor lies at an address of its own, which nothing reads.
  void* address() { return reinterpret_cast<void*>(last_address += kSpacing); }
  Tensor tensor(DType dtype, std::initializer_list<std::int64_t> shape) { return contiguous(address(), dtype, shape); }
  Tensor per_sequence() { return tensor(kInt32, {p.batch}); }
  Tensor per_token() { return tensor(kInt32, {p.batch, p.q_len}); }
  Tensor like(Tensor other) {
    other.data = address();
    return other;
  }
};

namespace {

// ---- Features ----

void causal(Call& c) { c.options.mask.causal = Causal::kBottomRight; }
void window(Call& c) { c.options.mask.window = {1023, 0}; }
void bool_mask(Call& c) { c.options.mask.dense = c.tensor(kBool, {c.p.batch, 1, c.p.q_len, c.p.kv_len}); }
void float_mask(Call& c) { c.options.mask.dense = c.tensor(c.p.dtype, {c.p.batch, 1, c.p.q_len, c.p.kv_len}); }
void chunk(Call& c) { c.options.mask.chunk = 1024; }
void prefix(Call& c) { c.options.mask.prefix_lengths = c.per_sequence(); }
void sink_tokens(Call& c) { c.options.mask.sink_tokens = 4; }
void block_sparse(Call& c) { c.options.mask.block_sparse = {.local_blocks = 16, .vertical_stride = 8, .head_step = 1}; }
void block_map(Call& c) {
  c.options.mask.block_map.keep = c.tensor(kBool, {1, c.p.heads, (c.p.q_len + 127) / 128, c.p.kv_len / 128});
}
void bits(Call& c) { c.options.mask.bit_mask.words = c.tensor(kInt32, {c.p.batch, 1, c.p.q_len, c.p.kv_len / 32}); }
void tensorrt_llm_bits(Call& c) {
  const std::int64_t padded_rows = c.p.batch * ((c.p.q_len + 127) / 128 * 128);
  c.options.mask.bit_mask = {c.tensor(kInt32, {padded_rows, c.p.kv_len / 32}), BitMask::Layout::kTensorRtLlm};
}
void tree(Call& c) {
  c.options.mask.tree = {c.tensor(kInt32, {c.p.batch, c.p.q_len, (c.p.q_len + 31) / 32}), c.per_token()};
}
void key_list(Call& c) { c.options.mask.key_list = {c.tensor(kInt32, {c.p.batch, 1, c.p.q_len, 2048})}; }
void listed_slots(Call& c) { c.options.mask.key_list.slots = true; }
void small_block_map(Call& c) {
  c.options.mask.block_map = {c.tensor(kBool, {1, c.p.heads, c.p.q_len / 64, c.p.kv_len / 64}), 64, 64};
}
void block_list(Call& c) {
  c.options.mask.key_list = {.indices = c.tensor(kInt32, {c.p.heads, c.p.q_len / 64, 10}),
                             .rows = 64,
                             .keys = 64,
                             .counts = c.tensor(kInt32, {c.p.heads, c.p.q_len / 64})};
}
void sol(Call& c) { c.options.sparsity = {1, c.tensor(kInt32, {1, 2})}; }

void softcap(Call& c) { c.options.score.softcap = 50; }
void sinks(Call& c) { c.options.score.sinks = c.tensor(kFloat32, {c.p.heads}); }
void alibi(Call& c) { c.options.score.alibi.slopes = c.tensor(kFloat32, {c.p.heads}); }
void bias_table(Call& c) {
  c.options.score.relative_bias.table = c.tensor(c.p.dtype, {c.p.heads, c.p.kv_len, c.p.kv_len});
}
void bias_buckets(Call& c) { c.options.score.relative_bias = {c.tensor(kFloat32, {c.p.heads, 32}), 128}; }

void neox(Call& c) { c.options.rope.table = c.tensor(kFloat32, {c.p.kv_len, c.p.dim / 2, 2}); }
void gptj(Call& c) { c.options.rope = {c.tensor(kFloat32, {c.p.kv_len, c.p.dim / 2, 2}), Rope::Style::kGptj}; }
void cos_and_sin(Call& c) { c.options.rope.cos = c.options.rope.sin = c.tensor(c.p.dtype, {c.p.kv_len, c.p.dim / 2}); }
void mrope(Call& c) {
  neox(c);
  c.options.rope.positions = c.tensor(kInt32, {3, c.p.batch, c.p.q_len});
  c.options.rope.axes = c.tensor(kInt32, {c.p.dim / 2});
}
void qkv_bias(Call& c) {
  c.options.inputs.qkv_bias.q = c.tensor(c.p.dtype, {c.p.heads, c.p.dim});
  c.options.inputs.qkv_bias.k = c.tensor(c.p.dtype, {c.p.kv_heads, c.p.dim});
  c.options.inputs.qkv_bias.v = c.tensor(c.p.dtype, {c.p.kv_heads, c.p.v_dim});
}
void qk_norm(Call& c) { c.options.inputs.qk_norm.q = c.options.inputs.qk_norm.k = c.tensor(kFloat32, {c.p.dim}); }
void v_norm(Call& c) { c.options.inputs.qk_norm.v = c.tensor(kFloat32, {c.p.v_dim}); }
void norm_across_heads(Call& c) {
  c.options.inputs.qk_norm = {.q = c.tensor(kFloat32, {c.p.heads, c.p.dim}),
                              .k = c.tensor(kFloat32, {c.p.kv_heads, c.p.dim}),
                              .across_heads = true};
}
void logn(Call& c) { c.options.inputs.logn = c.tensor(kFloat32, {c.p.kv_len}); }

void gate(Call& c) { c.options.gate = c.tensor(c.p.dtype, {c.p.batch, c.p.q_len, c.p.heads, c.p.v_dim}); }
void head_gate(Call& c) { c.options.gate = c.tensor(kFloat32, {c.p.batch, c.p.q_len, c.p.heads, 1}); }

void mixed(Call& c) { c.options.sequences.q_lengths = c.per_sequence(); }
void prefixes(Call& c) { c.options.prefixes = c.tensor(kInt32, {c.p.batch, kPrefixLevels, 2}); }
void invariant(Call& c) { c.options.batch_invariant = true; }
void ring(Call& c) { c.cache.ring = Ring{}; }
void shift(Call& c) { c.cache.position_shift = true; }
void beams(Call& c) { c.cache.beams = {c.tensor(kInt32, {c.p.batch / 4, 4, c.p.kv_len}), c.per_sequence()}; }
void two_pools(Call& c) {
  c.cache.v_page_table = c.like(c.cache.page_table);
  c.cache.second_k = c.like(c.cache.k);
  c.cache.second_v = c.like(c.cache.v);
}
void cross(Call& c) {
  c.options.mask.causal = Causal::kNone;
  c.tensors.k = c.tensor(c.p.dtype, {c.p.batch, 1500, c.p.kv_heads, c.p.dim});
  c.tensors.v = c.like(c.tensors.k);
}
void latent(Call& c) {
  c.options.rope = {.table = c.tensor(kFloat32, {c.p.kv_len, (c.p.dim - c.p.v_dim) / 2, 2}),
                    .first_channel = c.p.v_dim};
  c.cache.v = c.cache.k;
  c.cache.v.shape[3] = c.p.v_dim;
  c.tensors.v = {};
}

void eight_bit(Call& c) { c.options.quantization.precision = Precision::kInt8; }
void fp8(Call& c) { c.options.quantization.precision = Precision::kFp8; }
void key_padding(Call& c) { c.options.mask.dense = c.tensor(kBool, {c.p.batch, 1, 1, c.p.kv_len}); }
void e4m3_inputs(Call& c) {
  for (Tensor* input : {&c.tensors.q, &c.tensors.k, &c.tensors.v}) input->dtype = kFloat8E4M3;
  c.options.quantization.qkv_scales.q = c.tensor(kFloat32, {c.p.batch, c.p.heads});
}
void e4m3_cache(Call& c) { c.cache.k.dtype = c.cache.v.dtype = kFloat8E4M3; }
void e5m2_cache(Call& c) { c.cache.k.dtype = c.cache.v.dtype = kFloat8E5M2; }
void nvfp4_cache(Call& c) {
  const auto pool = [&](DType dtype, std::int64_t channels_per_element) {
    return c.tensor(dtype, {c.cache.k.shape[0], c.p.page_size, c.p.kv_heads, c.p.dim / channels_per_element});
  };
  for (Tensor* codes : {&c.cache.k, &c.cache.v}) *codes = pool(kFloat4E2M1x2, 2);
  for (Tensor* scales : {&c.cache.k_block_scales, &c.cache.v_block_scales}) *scales = pool(kFloat8E4M3, 16);
}
void records(Call& c) {
  c.cache.v = c.cache.k = c.tensor(kUInt8, {c.cache.k.shape[0], c.p.page_size, 1, 656});
  c.cache.v.shape[3] = c.p.v_dim;
}
void int8_cache(Call& c) {
  c.cache.k.dtype = c.cache.v.dtype = kInt8;
  c.cache.k_scale = c.cache.v_scale = c.tensor(kFloat32, {c.p.kv_heads});
}
void e4m3_output(Call& c) { c.tensors.out.dtype = kFloat8E4M3; }
void nvfp4_output(Call& c) {
  c.tensors.out = c.tensor(kFloat4E2M1x2, {c.p.batch, c.p.q_len, c.p.heads, c.p.v_dim / 2});
  const std::int64_t padded_rows = (c.p.batch * c.p.q_len + 127) / 128 * 128;
  c.options.quantization.out_block_scales = c.tensor(kFloat8E4M3, {padded_rows, c.p.heads * c.p.v_dim / 16});
}

// ---- Problems ----

// clang-format off
const Problem kProblems[] = {
    {.name = "causal prefill", .everywhere = true, .features = {causal}},
    {.name = "paged decode", .everywhere = true, .storage = kPagedCache, .q_len = 1, .features = {neox}},
    {.name = "float32 prefill", .everywhere = true, .dtype = kFloat32, .dim = 64, .features = {causal}},

    {.name = "full attention", .kv_heads = 32},
    {.name = "head size 40", .dtype = kFloat16, .kv_heads = 32, .dim = 40},
    {.name = "head size 64", .dim = 64, .features = {causal}},
    {.name = "head size 72", .kv_heads = 32, .dim = 72},
    {.name = "head sizes 192 and 128", .kv_heads = 32, .dim = 192, .v_dim = 128, .features = {causal}},
    {.name = "head size 256, window, softcap", .dim = 256, .features = {window, softcap}},
    {.name = "head sizes 576 and 512", .dim = 576, .v_dim = 512, .features = {causal}},
    {.name = "float32, head size 576", .dtype = kFloat32, .dim = 576},
    {.name = "unaligned rows", .dtype = kFloat16, .dim = 59, .v_dim = 21},
    {.name = "long rows", .dtype = kFloat16, .kv_len = 1 << 20, .features = {causal}},
    {.name = "long rows, head size 64, bool mask", .dtype = kFloat16, .kv_len = 1 << 17, .dim = 64,
     .features = {bool_mask}},
    {.name = "long rows, paged mixed batch", .storage = kPagedCache, .dtype = kFloat16, .q_len = 512, .kv_len = 1 << 20,
     .features = {mixed}},
    {.name = "bool mask", .features = {bool_mask}},
    {.name = "float mask", .dtype = kFloat16, .dim = 64, .features = {float_mask}},
    {.name = "packed, sinks", .storage = kPacked, .dtype = kFloat16, .features = {causal, sinks}},
    {.name = "paged mixed batch", .storage = kPagedCache, .q_len = 512, .features = {mixed, neox}},
    {.name = "linear chunk, window", .storage = kLinearCache, .dtype = kFloat16, .q_len = 512, .dim = 64,
     .features = {mixed, window, sinks, gptj}},
    {.name = "packed rows, pages of 1", .storage = kPagedCache, .q_len = 512, .page_size = 1, .features = {mixed}},
    {.name = "packed rows, head size 64, E4M3", .storage = kPagedCache, .q_len = 512, .dim = 64,
     .features = {mixed, window, e4m3_cache}},
    {.name = "packed rows, head size 256", .storage = kPagedCache, .q_len = 512, .dim = 256, .features = {mixed}},
    {.name = "packed rows, head size 256, E4M3", .storage = kPagedCache, .q_len = 512, .dim = 256,
     .features = {mixed, softcap, e4m3_cache}},
    {.name = "packed rows, head size 512", .storage = kPagedCache, .q_len = 512, .dim = 512, .features = {mixed}},
    {.name = "packed rows, latent", .storage = kPagedCache, .q_len = 2, .heads = 128, .kv_heads = 1, .dim = 576,
     .v_dim = 512, .page_size = 64, .features = {latent}},

    {.name = "decode, batch 1", .storage = kLinearCache, .batch = 1, .q_len = 1, .heads = 14, .kv_heads = 2, .dim = 64,
     .features = {neox}},
    {.name = "decode, 4 drafts, odd pages", .storage = kPagedCache, .dtype = kFloat16, .batch = 16, .q_len = 4,
     .page_size = 24, .features = {mixed, gptj}},
    {.name = "decode, head size 256, softcap", .storage = kPagedCache, .q_len = 1, .dim = 256,
     .features = {window, softcap}},
    {.name = "decode, batch 1, E4M3", .storage = kPagedCache, .batch = 1, .q_len = 1, .kv_len = 1024,
     .features = {neox, e4m3_cache}},
    {.name = "decode, bool mask", .q_len = 1, .features = {bool_mask}},
    {.name = "decode, float32", .storage = kLinearCache, .dtype = kFloat32, .q_len = 1, .features = {neox}},
    {.name = "decode, head sizes 576 and 512", .storage = kPagedCache, .q_len = 1, .heads = 128, .kv_heads = 1,
     .dim = 576, .v_dim = 512, .page_size = 64},
    {.name = "decode, shared prefixes", .everywhere = true, .storage = kPagedCache, .batch = 64, .q_len = 1, .features = {prefixes}},
    {.name = "merge", .storage = kPartials},
    {.name = "write_cache", .storage = kSlots},

    // A mixed batch with a cache reaches the prepare, prefill and decode kernels at once.
    {.name = "with bias, norm, M-RoPE, logn", .storage = kPagedCache, .q_len = 512,
     .features = {mixed, qkv_bias, qk_norm, mrope, logn}},
    {.name = "with norm and RoPE, no cache", .dim = 64, .features = {qk_norm, mrope}},
    {.name = "with separate cosines and sines", .storage = kPagedCache, .q_len = 512, .features = {mixed, cos_and_sin}},
    {.name = "with a gate, head size 256", .storage = kPagedCache, .q_len = 512, .dim = 256, .features = {mixed, gate}},
    {.name = "with a gate for each head", .features = {causal, head_gate}},
    {.name = "with a norm on V", .storage = kPagedCache, .q_len = 512, .features = {mixed, neox, qk_norm, v_norm}},
    {.name = "with norms across heads", .storage = kPagedCache, .q_len = 512,
     .features = {mixed, neox, norm_across_heads}},
    {.name = "with ALiBi, two pools", .storage = kPagedCache, .q_len = 512, .features = {mixed, alibi, two_pools}},
    {.name = "with a bias table, prefix", .dtype = kFloat16, .dim = 64,
     .features = {mixed, causal, bias_table, prefix}},
    {.name = "with T5 buckets", .dim = 64, .features = {mixed, causal, bias_buckets}},
    {.name = "with chunks, invariant", .storage = kPagedCache, .q_len = 512, .features = {mixed, chunk, invariant}},
    {.name = "with block-sparse", .features = {mixed, causal, block_sparse}},
    {.name = "with a block map and bits", .features = {mixed, block_map, bits}},
    {.name = "with TensorRT-LLM's bits", .dtype = kFloat16, .features = {mixed, tensorrt_llm_bits}},
    {.name = "with a tree", .storage = kPagedCache, .q_len = 128, .features = {mixed, neox, tree}},
    {.name = "with a ring, sink tokens, shift", .storage = kLinearCache, .q_len = 512,
     .features = {mixed, neox, window, sink_tokens, ring, shift}},
    {.name = "with one query, buckets, sparse", .storage = kPagedCache, .q_len = 1,
     .features = {bias_buckets, block_sparse}},
    {.name = "with one query, block map, bits", .q_len = 1, .features = {block_map, bits}},
    {.name = "with beams", .storage = kLinearCache, .dtype = kFloat16, .q_len = 1, .features = {neox, beams}},
    {.name = "with cross attention", .storage = kLinearCache, .dtype = kFloat16, .q_len = 1, .kv_heads = 32, .dim = 64,
     .features = {cross}},
    {.name = "with a latent cache", .storage = kPagedCache, .batch = 64, .q_len = 1, .heads = 16, .kv_heads = 1,
     .dim = 576, .v_dim = 512, .page_size = 64, .features = {latent}},

    {.name = "key list, latent slots", .everywhere = true, .storage = kPagedCache, .q_len = 1, .heads = 128,
     .kv_heads = 1, .dim = 576, .v_dim = 512, .page_size = 64, .features = {latent, key_list, listed_slots}},
    {.name = "key list, E4M3 cache", .storage = kPagedCache, .q_len = 512, .heads = 16, .kv_heads = 2, .dim = 256,
     .features = {mixed, key_list, e4m3_cache}},
    {.name = "key list, float mask", .dim = 192, .v_dim = 128, .features = {key_list, float_mask}},
    {.name = "key list of blocks", .everywhere = true, .kv_heads = 32, .features = {block_list}},
    {.name = "Sol", .everywhere = true, .kv_heads = 32, .features = {sol}},
    {.name = "Sol, 8 bits", .kv_heads = 32, .features = {sol, eight_bit}},
    {.name = "block map of 64", .kv_heads = 32, .features = {small_block_map}},
    {.name = "Sol, key padding", .storage = kPacked, .dtype = kFloat16, .dim = 64, .features = {sol, key_padding}},
    {.name = "key list of blocks, 8 bits", .kv_heads = 32, .features = {block_list, eight_bit}},
    {.name = "decode, head size 16", .storage = kPagedCache, .q_len = 1, .dim = 16},
    {.name = "key list, decode", .everywhere = true, .storage = kPagedCache, .q_len = 1, .heads = 16, .kv_heads = 2,
     .dim = 256, .features = {neox, key_list}},
    {.name = "key list, ALiBi, bits", .storage = kPacked, .features = {causal, block_list, alibi, bits}},

    {.name = "8 bits, full attention", .everywhere = true, .kv_heads = 32, .features = {eight_bit}},
    {.name = "8 bits, head size 40, key padding", .dtype = kFloat16, .dim = 40, .features = {eight_bit, key_padding}},
    {.name = "8 bits, head size 256, paged", .storage = kPagedCache, .q_len = 512, .dim = 256, .features = {eight_bit}},
    {.name = "8 bits, float32, odd head sizes", .dtype = kFloat32, .dim = 571, .v_dim = 21, .features = {fp8}},
    {.name = "8 bits, E4M3 inputs", .storage = kPacked, .dim = 64, .features = {causal, e4m3_inputs}},

    {.name = "codes: E4M3 cache and output", .everywhere = true, .storage = kPagedCache, .q_len = 512,
     .features = {mixed, neox, e4m3_cache, e4m3_output}},
    {.name = "codes: INT8 cache, NVFP4 output", .storage = kPagedCache, .dtype = kFloat16, .q_len = 512,
     .features = {mixed, qk_norm, int8_cache, nvfp4_output}},
    {.name = "codes: odd head sizes", .storage = kLinearCache, .q_len = 512, .dim = 59, .v_dim = 21,
     .features = {e4m3_cache, e4m3_output}},
    {.name = "codes: 8 bits into NVFP4", .dim = 80, .features = {eight_bit, nvfp4_output}},
    {.name = "codes: decode, E4M3 cache", .everywhere = true, .storage = kPagedCache, .batch = 64, .q_len = 1,
     .features = {neox, e4m3_cache}},
    {.name = "codes: decode, INT8, ring, shift", .storage = kLinearCache, .batch = 1, .q_len = 1,
     .features = {neox, window, ring, shift, int8_cache, nvfp4_output}},
    {.name = "codes: decode, latent", .storage = kPagedCache, .batch = 64, .q_len = 1, .heads = 32, .kv_heads = 1,
     .dim = 576, .v_dim = 512, .page_size = 64, .features = {latent, e4m3_cache}},

    {.name = "codes: E5M2 cache", .storage = kPagedCache, .q_len = 512, .features = {mixed, neox, e5m2_cache}},
    {.name = "codes: NVFP4 cache", .everywhere = true, .storage = kPagedCache, .q_len = 512,
     .features = {mixed, neox, qk_norm, nvfp4_cache}},
    {.name = "codes: NVFP4 decode", .everywhere = true, .storage = kPagedCache, .q_len = 1, .features = {neox, nvfp4_cache}},
    {.name = "codes: NVFP4 drafts", .storage = kPagedCache, .dtype = kFloat16, .q_len = 8, .features = {nvfp4_cache}},
    {.name = "codes: packed rows, latent", .storage = kPagedCache, .q_len = 2, .heads = 128, .kv_heads = 1, .dim = 576,
     .v_dim = 512, .page_size = 64, .features = {latent, e4m3_cache}},
    {.name = "codes: records, key list", .storage = kPagedCache, .q_len = 1, .heads = 128, .kv_heads = 1, .dim = 576,
     .v_dim = 512, .page_size = 64, .features = {latent, records, key_list}},

    {.name = "softcap", .features = {causal, softcap}},
    {.name = "head size 64, ALiBi", .dtype = kFloat16, .dim = 64, .features = {causal, alibi}},
    {.name = "decode, head size 80", .storage = kPagedCache, .batch = 16, .q_len = 1, .dim = 80, .features = {neox}},
};
// clang-format on

}  // namespace

std::span<const Problem> problems() { return kProblems; }

std::vector<cuda::KernelSource> kernels_of(const Problem& p, const cuda::GpuInfo& gpu) {
  Call c{p};
  const auto tokens = [&](std::int64_t count, std::int64_t heads, std::int64_t dim) {
    return p.storage == kPacked ? c.tensor(p.dtype, {p.batch * count, heads, dim})
                                : c.tensor(p.dtype, {p.batch, count, heads, dim});
  };
  if (p.storage == kPartials) {
    const auto part = [&] {
      return Partial{tokens(p.q_len, p.heads, p.v_dim), c.tensor(kFloat32, {p.batch, p.heads, p.q_len})};
    };
    return {cuda::source_of(cuda::merge_variant(core::lower_merge(std::array{part(), part()}, part())))};
  }

  if (p.storage == kSlots) {
    const Tensor k = c.tensor(p.dtype, {p.q_len, p.kv_heads, p.dim}), slots = c.tensor(DType::kInt64, {p.q_len});
    const auto pool = [&] { return c.tensor(DType::kFloat8E4M3, {p.batch, p.page_size, p.kv_heads, p.dim}); };
    const KVCache cache{.k = pool(), .v = pool()};
    const core::Sizes sizes = core::validate_write(k, k, cache, slots, Backend::kAuto);
    return cuda::plan_append(core::lower_write(k, k, cache, slots, sizes), cuda::kEveryLength).kernels();
  }

  const bool cached = p.storage == kLinearCache || p.storage == kPagedCache;
  const std::int64_t given_keys = cached ? p.q_len : p.kv_len;
  c.tensors = {.q = tokens(p.q_len, p.heads, p.dim),
               .k = tokens(given_keys, p.kv_heads, p.dim),
               .v = tokens(given_keys, p.kv_heads, p.v_dim),
               .out = tokens(p.q_len, p.heads, p.v_dim)};
  if (p.storage == kPacked) c.options.sequences.q_offsets = c.tensor(kInt32, {p.batch + 1});
  if (cached) {
    const std::int64_t page_size = p.storage == kPagedCache ? p.page_size : p.kv_len, width = p.kv_len / page_size;
    c.cache = {.k = c.tensor(p.dtype, {p.batch * width, page_size, p.kv_heads, p.dim}),
               .v = c.tensor(p.dtype, {p.batch * width, page_size, p.kv_heads, p.v_dim}),
               .lengths = c.per_sequence()};
    if (p.storage == kPagedCache) c.cache.page_table = c.tensor(kInt32, {p.batch, width});
  }
  for (const Feature add_to : p.features) add_to(c);
  const core::Call call{c.tensors, cached ? &c.cache : nullptr, c.options};
  const rules::Problem lowered = core::lower(call, core::validate(call, Backend::kAuto, core::Purpose::kPlan));
  return cuda::plan_call(lowered, cuda::Target::of(gpu)).kernels();
}

}  // namespace foveal::compile_check
