// Rank 0 means "not given". A tensor that has memory all the same is a scalar, or a view whose rank was forgotten, and
// to drop such a mask or scale would give a wrong result in silence.
#include "core/validate/validator.h"

namespace foveal::core {
namespace {

void check_tensors(const Tensors& tensors) {
  check_has_rank("q", tensors.q);
  check_has_rank("k", tensors.k);
  check_has_rank("v", tensors.v);
  check_has_rank("out", tensors.out);
  check_has_rank("lse", tensors.lse);
}

void check_option_tensors(const Options& options) {
  const auto& [sequences, inputs, rope, mask, score, quantization, batch_invariant] = options;
  check_has_rank("q_offsets", sequences.q_offsets);
  check_has_rank("kv_offsets", sequences.kv_offsets);
  check_has_rank("q_lengths", sequences.q_lengths);
  check_has_rank("kv_lengths", sequences.kv_lengths);
  check_has_rank("qkv_bias.q", inputs.qkv_bias.q);
  check_has_rank("qkv_bias.k", inputs.qkv_bias.k);
  check_has_rank("qkv_bias.v", inputs.qkv_bias.v);
  check_has_rank("qk_norm.q", inputs.qk_norm.q);
  check_has_rank("qk_norm.k", inputs.qk_norm.k);
  check_has_rank("logn", inputs.logn);
  check_has_rank("rope.table", rope.table);
  check_has_rank("rope.axes", rope.axes);
  check_has_rank("positions", rope.positions);
  check_has_rank("position_offsets", rope.position_offsets);
  check_has_rank("mask", mask.dense);
  check_has_rank("prefix_lengths", mask.prefix_lengths);
  check_has_rank("block_map.keep", mask.block_map.keep);
  check_has_rank("bit_mask.words", mask.bit_mask.words);
  check_has_rank("bit_mask.first_rows", mask.bit_mask.first_rows);
  check_has_rank("tree.words", mask.tree.words);
  check_has_rank("tree.depths", mask.tree.depths);
  check_has_rank("sinks", score.sinks);
  check_has_rank("alibi.slopes", score.alibi.slopes);
  check_has_rank("relative_bias.table", score.relative_bias.table);
  check_has_rank("qkv_scales.q", quantization.qkv_scales.q);
  check_has_rank("qkv_scales.k", quantization.qkv_scales.k);
  check_has_rank("qkv_scales.v", quantization.qkv_scales.v);
  check_has_rank("out_scale", quantization.out_scale);
  check_has_rank("out_block_scales", quantization.out_block_scales);
}

void check_cache_tensors(const KVCache& cache) {
  check_has_rank("cache.k", cache.k);
  check_has_rank("cache.v", cache.v);
  check_has_rank("cache.lengths", cache.lengths);
  check_has_rank("cache.page_table", cache.page_table);
  check_has_rank("cache.left_padding", cache.left_padding);
  check_has_rank("cache.v_page_table", cache.v_page_table);
  check_has_rank("cache.second_k", cache.second_k);
  check_has_rank("cache.second_v", cache.second_v);
  check_has_rank("cache.beams.indirection", cache.beams.indirection);
  check_has_rank("cache.beams.prompt_lengths", cache.beams.prompt_lengths);
  check_has_rank("cache.k_scale", cache.k_scale);
  check_has_rank("cache.v_scale", cache.v_scale);
}

}  // namespace

void Validator::check_absent_tensors() const {
  check_tensors(tensors_);
  check_option_tensors(options_);
  if (cache_ != nullptr) check_cache_tensors(*cache_);
}

}  // namespace foveal::core
