// The steps of validation. Each may rely on the sizes that those before it have found.
#pragma once

#include "core/schema.h"
#include "core/validate.h"

namespace foveal::core {

class Validator {
 public:
  Validator(const Call& call, Backend backend, Purpose purpose, const char* first_name = "q")
      : call_(call),
        tensors_(call.tensors),
        cache_(call.cache),
        options_(call.options),
        checks_(first_name, call.tensors.q.device, backend, purpose),
        packed_(call.options.sequences.q_offsets) {}

  Sizes run();
  Sizes run_for_write(const Tensor& slots);  // the call's q is a second view of k

 private:
  // validate.cpp
  void check_queries();
  void check_keys();
  void check_key_sequences() const;
  void take_kv_sizes(const char* k_name, const Tensor& k, const char* v_name, const Tensor& v);
  void check_outputs() const;
  void check_shape(const Option& option, const Tensor& tensor) const;
  Axis axis_of(Dim axis) const;
  void check_bounds() const;
  void check_overlaps() const;

  // cache.cpp
  void check_cache();
  void check_pools();
  void check_pages();
  void check_second_pool() const;
  void check_new_tokens();
  void check_new_values(bool packed, Axis tokens) const;
  void check_ring();
  void check_beams() const;
  void check_prefixes() const;
  void check_pool_overlaps() const;

  // cache_format.cpp
  Axis stored_channels() const;  // the last axis of cache.k
  void check_block_formats() const;
  void check_nvfp4_scales() const;
  void check_records() const;

  // options.cpp
  void check_mask() const;
  void check_blocks() const;
  void check_bits() const;
  void check_tree() const;
  const char* option_by_position() const;
  void check_score() const;
  void check_relative_bias() const;
  void check_inputs() const;
  void check_rope() const;
  void check_cos_and_sin() const;
  void check_positions() const;

  // sol.cpp
  void check_sol() const;

  // key_list.cpp
  void check_key_list() const;
  void check_listed_slots() const;

  // quantization.cpp
  void check_quantized_inputs() const;
  void check_out_layout() const;
  void check_block_scales() const;
  void check_scales() const;

  void check_batched(const char* name, const Tensor& tensor, DTypes dtypes, std::initializer_list<Axis> shape) const {
    checks_.check_batched(packed_, name, tensor, dtypes, shape);
  }
  void check_if_given(const char* name, const Tensor& tensor, DTypes dtypes, std::initializer_list<Axis> shape) const {
    if (tensor) checks_.check(name, tensor, dtypes, shape);
  }

  Axis batch() const { return {"B", sizes_.batch}; }
  Axis batch_or_one() const { return {"B", sizes_.batch, /*or_one=*/true}; }
  Axis rows() const { return {packed_ ? "T" : "S", sizes_.q_rows}; }
  Axis heads() const { return {"H", sizes_.heads}; }
  Axis kv_heads() const { return {"Hkv", sizes_.kv_heads}; }
  Axis dim() const { return {"D", sizes_.dim}; }
  Axis v_dim() const { return {"Dv", sizes_.v_dim}; }
  DTypes like_q() const { return {tensors_.q.dtype}; }

  bool q_lengths_vary() const { return packed_ || options_.sequences.q_lengths; }
  bool kv_lengths_vary() const { return packed_ || cache_ != nullptr || options_.sequences.kv_lengths; }

  // The axes of a mask that has an entry for each `block` of tokens. With ragged lengths any size will do.
  Axis mask_rows(const char* name, std::int64_t block = 1) const {
    return {name, q_lengths_vary() ? Axis::kAnySize : ceil_div(sizes_.q_rows, block)};
  }
  Axis mask_keys(const char* name, std::int64_t block = 1) const {
    return {name, kv_lengths_vary() ? Axis::kAnySize : ceil_div(sizes_.kv_rows, block)};
  }

  const Call& call_;
  const Tensors& tensors_;
  const KVCache* cache_;
  const Options& options_;
  TensorChecks checks_;
  bool packed_;
  Sizes sizes_{};
};

}  // namespace foveal::core
