// What cached_attention refuses.
#include "refusals.h"

namespace foveal::test {
namespace {

using enum DType;

class CachedRefusals : public Refusals {
 protected:
  CachedRefusals() {
    tensors = {random(kFloat32, {2, 2, 4, 8}), random(kFloat32, {2, 2, 2, 8}), random(kFloat32, {2, 2, 2, 8}),
               zeros({2, 2, 4, 8})};
    cache = {zeros({4, 4, 2, 8}), zeros({4, 4, 2, 8}), ints({1, 5}), listed(kInt32, {2, 2}, {0, -1, 2, 3})};
    options.rope.table = random(kFloat32, {7, 2, 2});
  }
  void call() const override { cached_attention(tensors, cache, options, context); }

  KVCache cache;
};

TEST_F(CachedRefusals, EightBits) {
  context.backend = Backend::kReference;
  EXPECT_TRUE(refused<TypeError>(tensors.q.dtype, kFloat8E4M3, "only the cache may have 8 bits"));
  EXPECT_TRUE(refused(cache.k_scale, zeros({1}), "cache.k_scale is given, but cache.k has dtype float32"));
  cache.k.dtype = cache.v.dtype = kInt8;
  EXPECT_TRUE(refused<TypeError>(cache.v.dtype, kFloat8E4M3, "cache.v has dtype float8_e4m3fn; it must be int8"));
  cache.k_scale = cache.v_scale = listed(kFloat32, {1}, {1});
  EXPECT_TRUE(refused(cache.v_scale, Tensor{}, "cache.k has dtype int8, but cache.v_scale is absent"));
  EXPECT_TRUE(refused(cache.k_scale, zeros({4}), "cache.k_scale has shape [4]; it must broadcast to [Hkv = 2]"));
  EXPECT_TRUE(
      refused(cache.v_scale, listed(kFloat32, {2}, {1, 0}), "cache.v_scale is 0 for head 1; it must be positive"));
  cache.v = cache.k;
  tensors.v = cache.v_scale = {};
  EXPECT_TRUE(refused(cache.v_scale, zeros({1}), "cache.v_scale is given, but cache.v is a view of cache.k"));
}

TEST_F(CachedRefusals, Arguments) {
  EXPECT_TRUE(refused(tensors.v, {}, "v is missing"));
  EXPECT_TRUE(refused(tensors.k.shape[1], 1, "v has shape [2, 2, 2, 8]; it must be [B = 2, Sk = 1, Hkv = 2, Dv = 8]"));
  EXPECT_TRUE(refused(cache.lengths, {}, "cache.lengths is missing; it must be a tensor of shape [B = 2]"));
  EXPECT_TRUE(refused(cache.page_table.rank, 0, "cache.page_table has data and rank 0"));
  EXPECT_TRUE(refused(cache.v.shape[0], 3, "cache.v has shape [3, 4, 2, 8]; it must be [pages = 4, page size = 4"));
  EXPECT_TRUE(refused(cache.k.strides[0], 0, "cache.k has shape [4, 4, 2, 8] and strides [0, 16, 8, 1]"));
  EXPECT_TRUE(refused(cache.page_table.shape[1], 1 << 27, "cache.page_table has 134217728 pages per sequence"));
  EXPECT_TRUE(refused(cache, {zeros({1, 9, 2, 8}), zeros({1, 9, 2, 8}), cache.lengths}, "a page for each of the 2"));
  EXPECT_TRUE(refused(options.sequences.kv_offsets, ints({0, 2, 4}), "kv_offsets is given without q_offsets"));
  EXPECT_TRUE(refused<TypeError>(cache.k.dtype, kFloat16, "cache.k has dtype float16; it must be float32"));
}

TEST_F(CachedRefusals, Overlaps) {
  auto* pool = static_cast<float*>(cache.k.data);
  EXPECT_TRUE(refused(tensors.out.data, pool + 100, "overlaps out"));
  EXPECT_TRUE(refused(tensors.k.data, pool + 16, "overlaps k"));
  EXPECT_TRUE(refused(cache.page_table.data, pool + 250, "overlaps cache.page_table"));

  auto* both = static_cast<float*>(zeros({4, 2, 4, 16}).data);
  cache.k.data = both;
  cache.v.data = both + 64;
  cache.k.strides[0] = cache.v.strides[0] = 128;
  EXPECT_NO_THROW(call());
  EXPECT_TRUE(refused(cache.v.data, both + 63, "cache.v must have memory of its own"));

  cache.k.shape[0] = cache.v.shape[0] = std::numeric_limits<int>::max();  // which says that the size is not known
  EXPECT_NO_THROW(call());
}

TEST_F(CachedRefusals, RopeTable) {
  Tensor& table = options.rope.table;
  EXPECT_TRUE(
      refused(table, zeros({7, 4}), "rope.table has shape [7, 4]; it must be [positions, R / 2, (cos, sin) = 2]"));
  EXPECT_TRUE(refused(table, zeros({7, 5, 2}), "at most the 8 channels of a head"));
  EXPECT_TRUE(refused(table.strides[0], 8, "it must be contiguous"));
  EXPECT_TRUE(refused(table.shape[0], 6, "rope.table has 6 positions; it must have at least 7 for sequence 1"));
}

TEST_F(CachedRefusals, Lengths) {
  for (const Backend backend : {Backend::kCpu, Backend::kReference}) {
    context.backend = backend;
    EXPECT_TRUE(refused(cache.lengths, ints({1, -1}), "cache.lengths[1] is -1; it must be at least 0"));
    EXPECT_TRUE(
        refused(cache.lengths, ints({1, 7}), "is 7, and the call adds 2; the capacity of the cache allows at most 8"));
    EXPECT_TRUE(refused(cache.lengths, ints({1, 0x7FFFFFFF}), "cache.lengths[1] is 2147483647"));
    EXPECT_TRUE(refused(options.sequences.max_kv_len, 6, "max_kv_len allows at most 6 keys"));
    EXPECT_TRUE(refused(cache.lengths_include_new, true, "with lengths_include_new it must be at least 2"));
    EXPECT_TRUE(refused(cache.left_padding, ints({0, -1}), "cache.left_padding[1] is -1; it must be from 0 to 8"));
  }
}

TEST_F(CachedRefusals, PagesThatAreReadOrWritten) {
  EXPECT_TRUE(refused(cache.page_table, listed(kInt32, {2, 2}, {0, 1, 4, 3}), "cache.page_table[1, 0] is 4"));
  EXPECT_TRUE(refused(cache.lengths, ints({3, 5}), "[0, 1] is -1; it must be at least 0 and below 4"));
  cache.left_padding = ints({8, 0});  // the new tokens are padding, which is stored but never read
  EXPECT_TRUE(refused(cache.lengths, ints({3, 5}), "cache.page_table[0, 1] is -1"));
}

TEST_F(CachedRefusals, Positions) {
  Rope& rope = options.rope;
  EXPECT_TRUE(refused(rope.axes, ints({0, 0}), "rope.axes is given without positions"));
  EXPECT_TRUE(refused(rope.positions, zero_ints({3, 2, 2}), "it must be [B = 2 or 1, S = 2]"));
  rope.positions = listed(kInt32, {2, 1, 2}, {0, 1, 2, 7});
  rope.axes = ints({0, 0});
  EXPECT_TRUE(refused(rope.axes, ints({0, 2}), "rope.axes[1] is 2; it must be at least 0 and below 2"));
  EXPECT_TRUE(refused(rope.axes, ints({0, 1}), "positions gives token 1 of sequence 0 the position 7"));
  EXPECT_TRUE(refused(cache.position_shift, true, "positions is given with position_shift"));
}

TEST_F(CachedRefusals, NewKeysOfTheirOwnLength) {
  Tensor& lengths = options.sequences.kv_lengths;
  lengths = ints({1, 2});
  EXPECT_TRUE(refused(lengths, ints({1, 3}), "kv_lengths gives sequence 1 a length of 3; the shape of k allows"));
  EXPECT_TRUE(refused(tensors, {.q = tensors.q, .out = tensors.out}, "kv_lengths is given without k"));
  EXPECT_TRUE(refused(tensors.q.shape[1], 0, "a call that appends must give q a row"));
  EXPECT_TRUE(
      refused(options.mask.tree.words, zero_ints({2, 2, 1}), "tree is given with new keys of their own length"));
  options.sequences.q_lengths = ints({0, 0});
  EXPECT_TRUE(refused(cache.lengths, ints({4, 5}), "cache.page_table[0, 1] is -1"));
}

TEST_F(CachedRefusals, Rings) {
  options.mask = {.window = {.left = 4}, .sink_tokens = 2};
  EXPECT_TRUE(
      refused(cache.ring, Ring{.start = 1}, "cache.ring starts at slot 1; it must start after the 2 sink tokens"));
  EXPECT_TRUE(refused(cache.ring, Ring{.size = 7}, "cache.ring.size is 7; it must be from 1 to 6"));
  EXPECT_TRUE(refused(cache.ring, Ring{.size = 1}, "cache.lengths[1] is 5, and a ring of 1 slots has overwritten"));
  EXPECT_TRUE(refused(cache.ring, Ring{.start = 4}, "cache.page_table[0, 1] is -1"));
}

TEST_F(CachedRefusals, Beams) {
  Beams& beams = cache.beams;
  EXPECT_TRUE(refused(beams.prompt_lengths, ints({1, 1}), "prompt_lengths is given without cache.beams.indirection"));
  EXPECT_TRUE(refused(beams.indirection, zero_ints({2, 2, 8}), "its first two sizes must multiply to 2"));
  EXPECT_TRUE(refused(beams.indirection, zero_ints({1, 2, 6}), "cache.beams.indirection allows at most 6 keys"));
  EXPECT_TRUE(
      refused(beams.indirection, filled(kInt32, {1, 2, 8}, 2), "indirection[0, 0, 0] is 2; it must be from 0 to 1"));
  EXPECT_TRUE(refused(beams.indirection, zero_ints({1, 2, 8}), "cache.page_table[a beam of request 0, 1] is -1"));
  cache.ring = Ring{};
  EXPECT_TRUE(refused(beams.indirection, zero_ints({1, 2, 7}), "has 7 slots; it must have at least 8"));
}

TEST_F(CachedRefusals, TablesAndPools) {
  EXPECT_TRUE(refused(cache.v_page_table, zero_ints({2, 3}), "it must be [B = 2, pages per sequence = 2]"));
  EXPECT_TRUE(refused(cache.v_page_table, filled(kInt32, {2, 2}, 4), "cache.v_page_table[0, 0] is 4"));
  EXPECT_TRUE(refused(cache.second_k, zeros({2, 4, 2, 8}), "cache.second_v is missing"));
  cache.second_k = zeros({2, 4, 2, 8});
  cache.second_v = zeros({2, 4, 2, 8});
  EXPECT_TRUE(refused(cache.second_v.strides, {64, 8, 32, 1}, "it must have those of cache.v, [64, 16, 8, 1]"));
  EXPECT_TRUE(refused(cache.page_table, {}, "cache.second_k is given without cache.page_table"));
  EXPECT_TRUE(refused(
      cache.lengths, ints({3, 5}),
      "is -1; it must be at least 0 and below 4, the pages of cache.k, or have bit 31 set and the rest below 2"));
}

TEST_F(CachedRefusals, LatentCaches) {
  EXPECT_TRUE(refused(cache.v, cache.k, "v is given, but cache.v is a view of cache.k"));
  Tensor transposed = cache.k;
  transposed.strides = {64, 8, 32, 1};
  EXPECT_TRUE(refused(cache.v, transposed, "cache.v must have memory of its own"));
  cache.v = cache.k;
  tensors.v = {};
  EXPECT_TRUE(refused(options.inputs.qkv_bias.v, zeros({2, 8}), "put the bias in the first channels of qkv_bias.k"));
  EXPECT_TRUE(refused(cache.position_shift, true, "with position_shift and a latent cache it must be at least 8"));
  cache.second_k = zeros({2, 4, 2, 8});
  EXPECT_TRUE(refused(cache.second_v, zeros({2, 4, 2, 8}), "it must be one of cache.second_k"));
}

}  // namespace
}  // namespace foveal::test
