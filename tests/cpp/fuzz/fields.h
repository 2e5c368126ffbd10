// Every argument of a call, under its name in the C API. A binding must name every member of its struct, so a new
// option cannot be forgotten here.
#pragma once

#include <algorithm>

#include "core/schema.h"
#include "foveal/tables.h"

namespace foveal::test {

#define FOVEAL_VISIT(field) visit(#field, field)

void for_each_mask_field(Mask& masks, auto visit) {
  auto& [causal, window, mask, chunk, prefix_lengths, sink_tokens, sparse, block_map, bit_mask, tree, key_list] = masks;
  FOVEAL_VISIT(causal), FOVEAL_VISIT(window.left), FOVEAL_VISIT(window.right), FOVEAL_VISIT(mask);
  FOVEAL_VISIT(chunk), FOVEAL_VISIT(prefix_lengths), FOVEAL_VISIT(sink_tokens);
  FOVEAL_VISIT(block_map.keep), FOVEAL_VISIT(block_map.rows), FOVEAL_VISIT(block_map.keys);
  FOVEAL_VISIT(bit_mask.words), FOVEAL_VISIT(bit_mask.layout), FOVEAL_VISIT(bit_mask.first_rows);
  FOVEAL_VISIT(tree.words), FOVEAL_VISIT(tree.depths);
  FOVEAL_VISIT(key_list.indices), FOVEAL_VISIT(key_list.rows), FOVEAL_VISIT(key_list.keys);
  FOVEAL_VISIT(key_list.counts), FOVEAL_VISIT(key_list.slots);
  if (!sparse) return;
  BlockSparse& block_sparse = *sparse;
  FOVEAL_VISIT(block_sparse.block_size), FOVEAL_VISIT(block_sparse.local_blocks);
  FOVEAL_VISIT(block_sparse.vertical_stride), FOVEAL_VISIT(block_sparse.head_step);
}

void for_each_field(Options& options, auto visit) {
  auto& [sequences, inputs, rope, mask, score, quantization, batch_invariant, sparsity, gate, prefixes] = options;
  FOVEAL_VISIT(batch_invariant), FOVEAL_VISIT(sparsity.tau), FOVEAL_VISIT(sparsity.keep), FOVEAL_VISIT(gate);
  FOVEAL_VISIT(prefixes);

  auto& [q_offsets, kv_offsets, q_lengths, kv_lengths, max_q_len, max_kv_len] = sequences;
  FOVEAL_VISIT(q_offsets), FOVEAL_VISIT(kv_offsets), FOVEAL_VISIT(q_lengths), FOVEAL_VISIT(kv_lengths);
  FOVEAL_VISIT(max_q_len), FOVEAL_VISIT(max_kv_len);

  auto& [qkv_bias, qk_norm, logn] = inputs;
  FOVEAL_VISIT(qkv_bias.q), FOVEAL_VISIT(qkv_bias.k), FOVEAL_VISIT(qkv_bias.v);
  FOVEAL_VISIT(qk_norm.q), FOVEAL_VISIT(qk_norm.k), FOVEAL_VISIT(qk_norm.epsilon), FOVEAL_VISIT(logn);
  FOVEAL_VISIT(qk_norm.v), FOVEAL_VISIT(qk_norm.across_heads);

  auto& [table, style, first_channel, axes, positions, position_offsets, cos, sin] = rope;
  visit("rope.table", table), visit("rope.style", style), visit("rope.first_channel", first_channel);
  visit("rope.axes", axes), FOVEAL_VISIT(positions), FOVEAL_VISIT(position_offsets);
  visit("rope.cos", cos), visit("rope.sin", sin);

  for_each_mask_field(mask, visit);

  auto& [scale, softcap, sinks, alibi, relative_bias] = score;
  FOVEAL_VISIT(scale), FOVEAL_VISIT(softcap), FOVEAL_VISIT(sinks);
  FOVEAL_VISIT(alibi.slopes), FOVEAL_VISIT(alibi.scaled), FOVEAL_VISIT(alibi.symmetric);
  FOVEAL_VISIT(relative_bias.table), FOVEAL_VISIT(relative_bias.max_distance);
  FOVEAL_VISIT(relative_bias.bidirectional);

  auto& [precision, qkv_scales, out_scale, out_block_scales, first_out_token] = quantization;
  FOVEAL_VISIT(precision), FOVEAL_VISIT(qkv_scales.q), FOVEAL_VISIT(qkv_scales.k), FOVEAL_VISIT(qkv_scales.v);
  FOVEAL_VISIT(out_scale), FOVEAL_VISIT(out_block_scales), FOVEAL_VISIT(first_out_token);
}

void for_each_field(KVCache& cache, auto visit) {
  auto& [k, v, lengths, page_table, left_padding, lengths_include_new, v_page_table, second_k, second_v, ring,
         position_shift, beams, k_scale, v_scale, k_block_scales, v_block_scales] = cache;
#define FOVEAL_VISIT_CACHE(field) visit("cache." #field, field)
  FOVEAL_VISIT_CACHE(k), FOVEAL_VISIT_CACHE(v), FOVEAL_VISIT_CACHE(second_k), FOVEAL_VISIT_CACHE(second_v);
  FOVEAL_VISIT_CACHE(lengths), FOVEAL_VISIT_CACHE(lengths_include_new), FOVEAL_VISIT_CACHE(left_padding);
  FOVEAL_VISIT_CACHE(page_table), FOVEAL_VISIT_CACHE(v_page_table), FOVEAL_VISIT_CACHE(position_shift);
  FOVEAL_VISIT_CACHE(k_scale), FOVEAL_VISIT_CACHE(v_scale);
  FOVEAL_VISIT_CACHE(k_block_scales), FOVEAL_VISIT_CACHE(v_block_scales);
  FOVEAL_VISIT_CACHE(beams.indirection), FOVEAL_VISIT_CACHE(beams.prompt_lengths);
#undef FOVEAL_VISIT_CACHE
  if (ring) visit("cache.ring.size", ring->size), visit("cache.ring.start", ring->start);
}

void for_each_field(core::Arguments& call, auto visit) {
  auto& [q, k, v, out, lse] = call.tensors;
  FOVEAL_VISIT(q), FOVEAL_VISIT(k), FOVEAL_VISIT(v), FOVEAL_VISIT(out), FOVEAL_VISIT(lse);
  for_each_field(call.options, visit);
  if (call.cache) for_each_field(*call.cache, visit);
}

void for_each_field(LinearScaling& scaling, auto visit) {
  auto& [factor] = scaling;
  FOVEAL_VISIT(factor);
}

void for_each_field(DynamicNtkScaling& scaling, auto visit) {
  auto& [factor, trained_length] = scaling;
  FOVEAL_VISIT(factor), FOVEAL_VISIT(trained_length);
}

void for_each_field(Llama3Scaling& scaling, auto visit) {
  auto& [factor, trained_length, low_freq_factor, high_freq_factor] = scaling;
  FOVEAL_VISIT(factor), FOVEAL_VISIT(trained_length), FOVEAL_VISIT(low_freq_factor), FOVEAL_VISIT(high_freq_factor);
}

void for_each_field(YarnScaling& scaling, auto visit) {
  auto& [factor, trained_length, beta_fast, beta_slow, truncate, mscale, mscale_all_dim, magnitude] = scaling;
  FOVEAL_VISIT(factor), FOVEAL_VISIT(trained_length), FOVEAL_VISIT(beta_fast), FOVEAL_VISIT(beta_slow);
  FOVEAL_VISIT(truncate), FOVEAL_VISIT(mscale), FOVEAL_VISIT(mscale_all_dim), FOVEAL_VISIT(magnitude);
}

void for_each_field(LongRopeScaling& scaling, auto visit) {
  auto& [factor, trained_length, short_factors, long_factors, short_magnitude, long_magnitude] = scaling;
  FOVEAL_VISIT(factor), FOVEAL_VISIT(trained_length), FOVEAL_VISIT(short_factors), FOVEAL_VISIT(long_factors);
  FOVEAL_VISIT(short_magnitude), FOVEAL_VISIT(long_magnitude);
}

void for_each_field(RopeFrequencies& frequencies, auto visit) {
  auto& [theta, scaling, length] = frequencies;
  FOVEAL_VISIT(theta), FOVEAL_VISIT(length);
  std::visit([&visit](auto& chosen) { for_each_field(chosen, visit); }, scaling);
}

#undef FOVEAL_VISIT

inline const core::Option& option_named(std::string_view name) {
  return *std::ranges::find(core::schema(), name, &core::Option::name);
}

}  // namespace foveal::test
