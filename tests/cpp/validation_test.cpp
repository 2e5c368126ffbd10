// What attention and merge refuse.
#include "refusals.h"

namespace foveal::test {
namespace {

using enum DType;

class DenseRefusals : public Refusals {
 protected:
  DenseRefusals() {
    tensors = {random(kFloat32, {2, 3, 4, 8}), random(kFloat32, {2, 5, 2, 8}), random(kFloat32, {2, 5, 2, 6}),
               zeros({2, 3, 4, 6}), zeros({2, 4, 3})};
  }
  void call() const override { attention(tensors, options, context); }
};

TEST_F(DenseRefusals, Shapes) {
  EXPECT_TRUE(refused(tensors.q, {}, "q is missing; it must be a tensor of shape [B, S, H, D]"));
  EXPECT_TRUE(refused(tensors.q.rank, 3, "q has shape [2, 3, 4]; it must be [B, S, H, D], or else packed"));
  EXPECT_TRUE(refused(tensors.q.rank, 9, "q has rank 9"));
  EXPECT_TRUE(refused(tensors.q.shape[1], -3, "q has shape [2, -3, 4, 8]"));
  EXPECT_TRUE(refused(tensors.k, {}, "k is missing"));
  EXPECT_TRUE(refused(tensors.k.shape[3], 7, "k has shape [2, 5, 2, 7]; it must be [B = 2, Sk, Hkv, D = 8]"));
  EXPECT_TRUE(refused(tensors.v.shape[1], 4, "v has shape [2, 4, 2, 6]; it must be [B = 2, Sk = 5, Hkv = 2, Dv]"));
  EXPECT_TRUE(refused(tensors.q.shape[2], 3, "q has 3 heads and k has 2; q's heads must be a positive multiple"));
  EXPECT_TRUE(refused(tensors.out.shape[3], 8, "out has shape [2, 3, 4, 8]; it must be [B = 2, S = 3, H = 4, Dv = 6]"));
  EXPECT_TRUE(refused(tensors.lse, zeros({2, 3, 4}), "lse has shape [2, 3, 4]; it must be [B = 2, H = 4, S = 3]"));
  EXPECT_TRUE(refused(options.mask.dense, zeros({3, 4}), "must broadcast to [B = 2, H = 4, Sq = 3, Sk = 5]"));
  EXPECT_TRUE(refused(options.score.sinks, zeros({2}), "sinks has shape [2]; it must be [H = 4]"));
}

TEST_F(DenseRefusals, DataWithNoRank) {
  const Tensor forgotten{.data = zeros({4}).data, .shape = {4}, .strides = {1}};
  EXPECT_TRUE(refused(options.score.sinks, forgotten, "sinks has data and rank 0; set its rank"));
  EXPECT_TRUE(refused(options.mask.dense, forgotten, "mask has data and rank 0"));
  EXPECT_TRUE(refused(options.quantization.out_scale, forgotten, "out_scale has data and rank 0"));
  EXPECT_TRUE(refused(tensors.lse.rank, 0, "lse has data and rank 0"));
}

TEST_F(DenseRefusals, Limits) {
  EXPECT_TRUE(refused(tensors.q.shape[3], 577, "q has 577 channels per head; it must have from 1 to 576"));
  EXPECT_TRUE(refused(tensors.v.shape[3], 0, "v has 0 channels per head"));
  EXPECT_TRUE(refused(tensors.q.shape[1], 1 << 29, "q has 536870912 tokens; it must have from 0 to 536870911"));
}

TEST_F(DenseRefusals, SizesThatOverflow) {
  constexpr auto kLeast = std::numeric_limits<std::int64_t>::min(), kMost = std::numeric_limits<std::int64_t>::max();
  for (const std::int64_t stride : {kLeast, kMost, std::int64_t{1} << 62, std::int64_t{-1} << 54}) {
    EXPECT_TRUE(refused(tensors.k.strides[1], stride, "it must span less than 2^56 bytes")) << stride;
    EXPECT_TRUE(refused(tensors.out.strides[0], stride, "it must span less than 2^56 bytes")) << stride;
  }
  EXPECT_TRUE(refused(tensors.k.shape[1], kMost, "k has shape [2, 9223372036854775807, 2, 8] and strides"));
  EXPECT_THROW(contiguous(nullptr, kFloat32, {1 << 30, 1 << 30, 1 << 30}), std::invalid_argument);
}

TEST_F(DenseRefusals, Enumerations) {
  EXPECT_TRUE(refused(options.mask.causal, Causal(3), "causal is 3; it must be kNone, kBottomRight or kTopLeft"));
  EXPECT_TRUE(refused(options.rope, {zeros({5, 3, 2}), Rope::Style(2)}, "rope.style is 2"));
  EXPECT_TRUE(refused(options.mask.bit_mask, {zero_ints({3, 1}), BitMask::Layout(-1)}, "bit_mask.layout is -1"));
  EXPECT_TRUE(refused(options.rope.style, Rope::Style(2), "rope.style is 2"));  // with no table too
  EXPECT_TRUE(refused(options.mask.bit_mask.layout, BitMask::Layout(-1), "bit_mask.layout is -1"));
  EXPECT_TRUE(refused(options.quantization.precision, Precision(4), "precision is 4"));
  EXPECT_TRUE(refused(context.backend, Backend(9), "backend is 9"));
  EXPECT_TRUE(refused(tensors.q.device.kind, Device::Kind(2), "the kind of a device is 2"));
  EXPECT_TRUE(refused(tensors.q.device, Device::cuda(-1), "q is on cuda:-1; the index of a device must be at least 0"));
}

TEST_F(DenseRefusals, Overlaps) {
  auto* memory = static_cast<float*>(zeros({1000}).data);
  tensors.out.data = memory + 500;  // and 144 elements on
  EXPECT_TRUE(refused(tensors.q.data, memory + 643, "overlaps q"));
  EXPECT_TRUE(refused(tensors.v.data, memory + 381, "overlaps v"));
  EXPECT_TRUE(refused(tensors.lse.data, memory + 600, "overlaps lse"));
  EXPECT_TRUE(refused(options.mask.dense, contiguous(memory + 510, kFloat32, {5}), "overlaps mask"));
  EXPECT_TRUE(refused(options.sequences.kv_lengths, contiguous(memory + 643, kInt32, {2}), "overlaps kv_lengths"));
  EXPECT_TRUE(refused(options.score.sinks, contiguous(tensors.lse.data, kFloat32, {4}), "lse must have memory of its"));

  // Each token of one buffer holds q, and then out.
  tensors.q.data = memory + 468;
  tensors.q.strides = {168, 56, 8, 1};
  tensors.out.strides = {168, 56, 6, 1};
  EXPECT_NO_THROW(call());
  EXPECT_TRUE(refused(tensors.q.data, memory + 469, "overlaps q"));
  EXPECT_TRUE(refused(tensors.q.data, memory + 467, "overlaps q"));
}

TEST_F(DenseRefusals, DTypes) {
  EXPECT_TRUE(
      refused<TypeError>(tensors.q.dtype, kInt32, "q has dtype int32; it must be float16, bfloat16, float32 or"));
  EXPECT_TRUE(refused<TypeError>(tensors.q.dtype, kFloat64, "which only the reference backend takes"));
  EXPECT_TRUE(refused<TypeError>(tensors.v.dtype, kFloat16, "v has dtype float16; it must be float32"));
  EXPECT_TRUE(refused<TypeError>(tensors.out.dtype, kBFloat16, "out has dtype bfloat16; it must be float32"));
  EXPECT_TRUE(refused<TypeError>(tensors.lse.dtype, kFloat16, "lse has dtype float16; it must be float32"));
  EXPECT_TRUE(refused<TypeError>(options.mask.dense, ints({1}), "mask has dtype int32; it must be bool, float16"));
}

TEST_F(DenseRefusals, Memory) {
  EXPECT_TRUE(refused(tensors.k.device, Device::cuda(1), "k is on cuda:1; it must be on cpu, like q"));
  EXPECT_TRUE(refused(tensors.v.data, nullptr, "v has a null data pointer"));
  EXPECT_TRUE(refused(tensors.k.data, static_cast<char*>(tensors.k.data) + 2, "float32 must be aligned to 4 bytes"));
  EXPECT_TRUE(refused(tensors.out.data, tensors.q.data, "out must have memory of its own"));
  for (const std::int64_t stride : {0, -6, 5, 24}) {
    EXPECT_TRUE(refused(tensors.out.strides[2], stride, "its elements must not overlap")) << stride;
  }
  EXPECT_TRUE(refused(tensors.lse.strides[0], 11, "lse has shape [2, 4, 3] and strides [11, 3, 1]"));
}

TEST_F(DenseRefusals, Scalars) {
  for (const double scale : {kNaN, kInf, -1e39}) EXPECT_TRUE(refused(options.score.scale, scale, "must be finite"));
  for (const double cap : {kNaN, kInf, -1.0, 1e-60}) EXPECT_TRUE(refused(options.score.softcap, cap, "softcap is "));
  EXPECT_TRUE(refused(options.mask.window.left, -1, "window.left is -1; it must be at least 0, or absent"));
  EXPECT_TRUE(refused(options.mask.window.right, -2, "window.right is -2"));
  EXPECT_TRUE(refused(options.sequences.max_q_len, 2, "max_q_len is 2; it must be at least 3"));
  EXPECT_TRUE(refused(options.sequences.max_kv_len, 4, "max_kv_len is 4; it must be at least 5"));
}

TEST_F(DenseRefusals, Combinations) {
  EXPECT_TRUE(refused(options.sequences.kv_offsets, ints({0, 2, 5}), "kv_offsets is given without q_offsets"));
  EXPECT_TRUE(refused(context.backend, Backend::kCudaHopper, "backend is cuda-hopper, but the tensors are on cpu"));
}

TEST_F(DenseRefusals, QueryLengths) {
  EXPECT_TRUE(refused(options.sequences.q_lengths, ints({3, 4}), "q_lengths gives sequence 1 a length of 4"));
  EXPECT_TRUE(refused(options.sequences.q_lengths, ints({-1, 3}), "the shape of q allows from 0 to 3 queries"));
}

TEST_F(DenseRefusals, KeyLengths) {
  EXPECT_TRUE(refused(options.sequences.kv_lengths, ints({5}), "kv_lengths has shape [1]; it must be [B = 2]"));
  EXPECT_TRUE(
      refused(options.sequences.kv_lengths, ints({5, 6}), "kv_lengths gives sequence 1 a length of 6; the shape of k"));
}

TEST_F(DenseRefusals, Bands) {
  Mask& mask = options.mask;
  mask = {.window = {3, 0}};
  EXPECT_TRUE(refused(mask.chunk, 0, "chunk is 0; it must be at least 1"));
  EXPECT_TRUE(refused(mask.sink_tokens, -1, "sink_tokens is -1"));
  EXPECT_TRUE(refused(mask.sink_tokens, 4, "sink_tokens is 4; it must be at most 3, which is window.left"));
  EXPECT_TRUE(refused(mask.prefix_lengths, ints({1, -2}), "prefix_lengths[1] is -2; it must be at least 0"));
}

TEST_F(DenseRefusals, Blocks) {
  Mask& mask = options.mask;
  EXPECT_TRUE(refused(mask.block_sparse, BlockSparse{.block_size = 0}, "block_sparse.block_size is 0"));
  EXPECT_TRUE(refused(mask.block_sparse, BlockSparse{.vertical_stride = 1 << 27}, "must be from 1 to 134217727"));
  EXPECT_TRUE(refused(mask.block_map, {filled(kBool, {2, 2}, 1), 2, 2}, "ceil(Sq / rows) = 2, ceil(Sk / keys) = 3]"));
  EXPECT_TRUE(refused(mask.block_map, {filled(kBool, {1}, 1), 0}, "block_map.rows is 0"));
  EXPECT_TRUE(refused<TypeError>(mask.block_map.keep, zeros({1}), "block_map.keep has dtype float32; it must be bool"));
}

TEST_F(DenseRefusals, Bits) {
  BitMask& bits = options.mask.bit_mask;
  EXPECT_TRUE(refused(bits.words, zero_ints({3, 0}), "the shape of bit_mask.words allows 0 keys; it must allow 5"));
  EXPECT_TRUE(refused(bits, {.words = zero_ints({3, 1}), .first_rows = ints({0, 0})}, "only TensorRT-LLM's layout"));
  bits = {zero_ints({256, 8}), BitMask::Layout::kTensorRtLlm};
  EXPECT_TRUE(refused(bits.words, zero_ints({256, 4}), "must be multiples of [128, 8]"));
  EXPECT_TRUE(refused(bits.words.strides[0], 0, "it must be contiguous"));
  EXPECT_TRUE(refused(bits.words.shape[0], 128, "bit_mask.words has 128 rows; it must have 128 for each of the 2"));
  EXPECT_TRUE(refused(bits.first_rows, ints({0, 254}), "bit_mask.first_rows[1] is 254; it must be from 0 to 253"));
}

TEST_F(DenseRefusals, Trees) {
  Tree& tree = options.mask.tree;
  EXPECT_TRUE(refused(tree.depths, zero_ints({2, 3}), "tree.depths is given without tree.words"));
  EXPECT_TRUE(refused(tree.words, zero_ints({3, 1}), "it must be [B = 2 or 1, S = 3, ceil(Sq / 32)]"));
  tree.words = zero_ints({1, 3, 1});
  EXPECT_TRUE(refused(options.mask.causal, Causal::kTopLeft, "tree is given with top-left causal"));
  EXPECT_TRUE(refused(tree.depths, listed(kInt32, {1, 3}, {0, 1, 3}), "query 2 of sequence 0 a depth of 3"));
}

TEST_F(DenseRefusals, Biases) {
  RelativeBias& relative = options.score.relative_bias;
  EXPECT_TRUE(refused(options.score.alibi.slopes, zeros({3, 4}), "alibi.slopes has shape [3, 4]"));
  EXPECT_TRUE(refused(relative.table, zeros({4, 32}), "or else hold buckets and come with a max_distance"));
  EXPECT_TRUE(refused(relative, {zeros({4, 32}), 16}, "relative_bias.max_distance is 16; it must be from 17"));
  EXPECT_TRUE(refused(relative, {zeros({4, 3}), 16, true}, "has 3 buckets; it must have from 4"));
  EXPECT_TRUE(refused(relative, {zeros({4, 5, 5}), 0, true}, "only buckets have sides"));
  EXPECT_TRUE(refused(relative.table, zeros({4, 3, 5}), "3 query and 5 key positions; it must have at least 5 and 5"));
}

TEST_F(DenseRefusals, Inputs) {
  Inputs& inputs = options.inputs;
  EXPECT_TRUE(refused(inputs.qkv_bias.v, zeros({2, 8}), "qkv_bias.v has shape [2, 8]; it must be [Hkv = 2, Dv = 6]"));
  EXPECT_TRUE(refused<TypeError>(inputs.qkv_bias.q, filled(kFloat16, {4, 8}, 0), "qkv_bias.q has dtype float16"));
  EXPECT_TRUE(refused(inputs.qk_norm.k, zeros({6}), "qk_norm.k has shape [6]; it must be [D = 8]"));
  EXPECT_TRUE(refused(inputs.qk_norm.v, zeros({1}), "qk_norm.v has shape [1]; it must be [Dv = "));
  inputs.qk_norm.across_heads = true;
  EXPECT_TRUE(refused(inputs.qk_norm.k, zeros({8}), "qk_norm.k has shape [8]; it must be [Hkv = 2, D = 8]"));
  EXPECT_TRUE(refused(inputs.qk_norm.epsilon, kNaN, "qk_norm.epsilon is nan"));
  EXPECT_TRUE(refused(inputs.logn, zeros({4}), "logn has 4 positions; it must have at least 5"));
}

TEST_F(DenseRefusals, Rope) {
  Rope& rope = options.rope;
  EXPECT_TRUE(refused(rope.position_offsets, ints({0, 0}), "position_offsets is given without rope.table"));
  rope.table = zeros({5, 3, 2});
  EXPECT_TRUE(refused(rope.first_channel, 3, "rope.first_channel is 3; it must be from 0 to 2"));
  EXPECT_TRUE(refused(rope.positions, zero_ints({2, 3}), "but k has other rows"));
  EXPECT_TRUE(refused(rope.position_offsets, ints({0, -1}),
                      "token 0 of sequence 1 has the position 0, to which position_offsets adds -1"));
  EXPECT_TRUE(refused(rope.table, zeros({2, 4, 3, 2}), "the position 4; rope.table has the positions from 0 to 3"));
  EXPECT_TRUE(refused(rope.table.shape[0], 4, "rope.table has 4 positions; it must have at least 5"));
  EXPECT_THROW(explain(tensors, {.rope = {zeros({4, 3, 2})}}), std::invalid_argument);
}

TEST_F(DenseRefusals, SeparateCosinesAndSines) {
  Rope& rope = options.rope;
  EXPECT_TRUE(refused(rope.cos, zeros({5, 3}), "rope.cos is given without rope.sin"));
  EXPECT_TRUE(refused(rope.sin, zeros({5, 3}), "rope.sin is given without rope.cos"));
  rope.cos = rope.sin = zeros({5, 3});
  EXPECT_TRUE(refused(rope.table, zeros({5, 3, 2}), "rope.table is given with rope.cos"));
  EXPECT_TRUE(refused(rope.sin, zeros({4, 3}), "rope.sin has shape [4, 3]; it must be [positions = 5, R / 2 = 3]"));
  EXPECT_TRUE(refused(rope.cos, zeros({3, 5, 3}), "rope.cos has shape [3, 5, 3]"));
  EXPECT_TRUE(refused<TypeError>(rope.cos, zero_ints({5, 3}), "rope.cos has dtype int32"));
  EXPECT_TRUE(refused<TypeError>(rope.sin, zero_ints({5, 3}), "rope.sin has dtype int32"));
  rope.sin = zeros({4, 3});
  EXPECT_TRUE(refused(rope.cos, zeros({4, 3}), "rope.cos has 4 positions; it must have at least 5"));
  rope.sin = zeros({5, 5});
  EXPECT_TRUE(refused(rope.cos, zeros({5, 5}), "rope.cos has shape [5, 5]; it must rotate at least one pair"));
}

class PackedRefusals : public Refusals {
 protected:
  PackedRefusals() {
    tensors = {random(kFloat32, {6, 2, 4}), random(kFloat32, {9, 2, 4}), random(kFloat32, {9, 2, 4}), zeros({6, 2, 4})};
    options.sequences = {ints({0, 2, 6}), ints({0, 5, 9})};
  }
  void call() const override { attention(tensors, options, context); }
};

TEST_F(PackedRefusals, Arguments) {
  Sequences& sequences = options.sequences;
  EXPECT_TRUE(refused(tensors.q, zeros({1, 6, 2, 4}), "q has shape [1, 6, 2, 4]; it must be [T, H, D]"));
  EXPECT_TRUE(refused(sequences.q_offsets, ints({}), "q_offsets has 0 entries"));
  EXPECT_TRUE(refused(sequences.kv_offsets, ints({0, 9}), "kv_offsets has shape [2]; it must be [B + 1 = 3]"));
  EXPECT_TRUE(refused(sequences.q_lengths, ints({2, 4}), "q_lengths is given with q_offsets"));
  EXPECT_TRUE(refused(sequences.kv_lengths, ints({5, 4}), "kv_lengths is given with q_offsets"));
  EXPECT_TRUE(refused(options.mask.bit_mask, {zero_ints({256, 8}), BitMask::Layout::kTensorRtLlm},
                      "bit_mask.first_rows is missing"));
  EXPECT_TRUE(refused<TypeError>(sequences.q_offsets.dtype, kFloat32, "q_offsets has dtype float32; it must be int32"));
}

TEST_F(PackedRefusals, Offsets) {
  Sequences& sequences = options.sequences;
  EXPECT_TRUE(refused(sequences.q_offsets, ints({0, 4, 3}), "q_offsets[1] is 4 and q_offsets[2] is 3"));
  EXPECT_TRUE(refused(sequences.q_offsets, ints({-1, 2, 6}), "q_offsets[0] is -1"));
  EXPECT_TRUE(refused(sequences.kv_offsets, ints({0, 5, 10}), "must lie from 0 to 9, the rows of k"));
  EXPECT_TRUE(refused(sequences.max_q_len, 3, "sequence 1 a length of 4; max_q_len allows from 0 to 3 queries"));
  EXPECT_TRUE(refused(sequences.max_kv_len, 4, "sequence 0 a length of 5; max_kv_len allows from 0 to 4 keys"));
  EXPECT_TRUE(refused(options.mask.dense, zeros({3, 5}), "the shape of mask allows from 0 to 3 queries"));
  EXPECT_TRUE(refused(options.mask.dense, zeros({4, 4}), "the shape of mask allows from 0 to 4 keys"));
  EXPECT_TRUE(refused(options.mask.block_map, {filled(kBool, {2}, 1), 2, 2}, "block_map.keep allows from 0 to 4 keys"));
  EXPECT_TRUE(refused(options.mask.tree.words, zero_ints({6, 0}), "tree.words allows from 0 to 0 queries"));
}

class QuantizedRefusals : public Refusals {
 protected:
  QuantizedRefusals() {
    tensors = {random(kFloat8E4M3, {2, 3, 4, 8}), random(kFloat8E4M3, {2, 5, 2, 8}), random(kFloat8E4M3, {2, 5, 2, 16}),
               filled(kInt8, {2, 3, 4, 8}, 0)};
    tensors.out.dtype = kFloat4E2M1x2;
    options.quantization.out_block_scales = filled(kFloat8E4M3, {128, 4}, 0);
    context.backend = Backend::kReference;
  }
  void call() const override { attention(tensors, options, context); }
};

TEST_F(QuantizedRefusals, Inputs) {
  Quantization& given = options.quantization;
  EXPECT_TRUE(refused<TypeError>(tensors.v.dtype, kInt8, "v has dtype int8; it must be float8_e4m3fn"));
  EXPECT_TRUE(refused(options.rope.table, zeros({5, 4, 2}), "rope is given, but q, k and v have dtype float8_e4m3fn"));
  EXPECT_TRUE(refused(options.inputs.qk_norm.k, zeros({8}), "qk_norm.k is given, but q, k and v have dtype"));
  EXPECT_TRUE(
      refused(given.qkv_scales.k, zeros({4}), "qkv_scales.k has shape [4]; it must broadcast to [B = 2, Hkv = 2]"));
  EXPECT_TRUE(refused(given.qkv_scales.q, zeros({2, 2, 4}), "qkv_scales.q has shape [2, 2, 4]"));
  EXPECT_TRUE(refused(given.qkv_scales.v, filled(kFloat32, {1}, -1), "qkv_scales.v is -1 for sequence 0 and head 0"));
  EXPECT_TRUE(refused<TypeError>(given.qkv_scales.q, ints({1}), "qkv_scales.q has dtype int32; it must be float32"));
}

TEST_F(QuantizedRefusals, Outputs) {
  Quantization& given = options.quantization;
  EXPECT_TRUE(refused<TypeError>(tensors.out.dtype, kFloat32, "out has dtype float32; it must be float16, bfloat16"));
  EXPECT_TRUE(refused(tensors.out.shape[3], 16, "it must be [B = 2, S = 3, H = 4, Dv / 2 = 8]"));
  EXPECT_TRUE(refused(tensors.v.shape[3], 8, "v has 8 channels per head; NVFP4 needs a multiple of 16"));
  EXPECT_TRUE(refused(tensors.out, filled(kFloat16, {2, 3, 4, 16}, 0), "out_block_scales is given, but out has dtype"));
  EXPECT_TRUE(refused(given.out_scale, zeros({2}), "out_scale has shape [2]"));
  EXPECT_TRUE(refused(given.out_block_scales, {}, "out_block_scales is missing"));
  EXPECT_TRUE(refused(given.out_block_scales.strides[0], 8, "it must be contiguous"));
  EXPECT_TRUE(refused(given.first_out_token, 123, "out_block_scales has 128 rows; it must have at least 256"));
  EXPECT_TRUE(refused(given.first_out_token, -1, "first_out_token is -1"));
}

class MergeRefusals : public Refusals {
 protected:
  void call() const override { merge(parts, result, context); }
  Partial partial() { return {random(kFloat32, {2, 3, 4, 8}), random(kFloat32, {2, 4, 3})}; }

  std::vector<Partial> parts{partial(), partial()};
  Partial result = partial();
};

TEST_F(MergeRefusals, Arguments) {
  EXPECT_TRUE(refused(parts, {}, "parts has 0 entries; it must have from 1 to 32"));
  EXPECT_TRUE(refused(parts, std::vector(33, parts[0]), "parts has 33 entries"));
  EXPECT_TRUE(refused(parts[1].lse, {}, "parts[1]: lse is missing"));
  EXPECT_TRUE(refused(parts[1].out.shape[3], 7, "parts[1]: out has shape [2, 3, 4, 7]; it must be [B = 2, S = 3"));
  EXPECT_TRUE(refused<TypeError>(parts[0].lse.dtype, kFloat16, "parts[0]: lse has dtype float16"));
  EXPECT_TRUE(refused(result.lse.rank, 0, "result.lse has data and rank 0"));
  EXPECT_TRUE(refused(result, parts[0], "result.out must have memory of its own"));
  EXPECT_TRUE(refused(result.out.strides[1], 0, "its elements must not overlap"));
}

}  // namespace
}  // namespace foveal::test
