// The fields of TensorRT-LLM's GPTAttention, and the names of its inputs and outputs. tables.cpp describes each.
#pragma once

#include <vector>

#include "plugin/buffer.h"
#include "plugin/kernels.h"

namespace foveal::trt::gpt {

using Size = std::int64_t;

enum class Position { kLearned, kGptj, kNeox, kLongRope, kAlibi, kScaledAlibi, kRelative, kChatGlm, kYarn, kMRope };
enum class Scaling { kNone, kLinear, kDynamic, kLong, kLlama3, kYarn, kMRope };
enum class MaskType { kPadding, kCausal, kSlidingWindow, kBidirectional, kGlm, kBlockSparse, kCustom };

// Bits of kv_cache_quant_mode. Its others describe the model's weights.
inline constexpr int kInt8Cache = 1 << 6, kFp8Cache = 1 << 7, kFp4Cache = 1 << 13;

// An NVFP4 output has a scale for each block of channels. The scales lie in tiles of tokens and blocks.
inline constexpr int kNvfp4Block = 16, kNvfp4TileTokens = 128, kNvfp4TileBlocks = 4;

struct Settings {
  int layer, heads, kv_heads, unsplit_kv_heads, head_size, unidirectional;
  Type type;
  float q_scaling, softcap;
  bool packed, unfused, has_bias, cross, skippable, logn;
  int max_context_length;

  Position position;
  Scaling scaling;
  int rope_dim, max_positions, original_max_positions, vision_start, vision_length, max_distance;
  float rope_base, rope_scale, short_magnitude, long_magnitude;

  MaskType mask;
  bool has_full_mask, dense_prefill, heads_share_blocks;
  int block_size, local_blocks, vertical_stride;

  bool cached, paged, paged_prefill, position_shift;
  int tokens_per_block, quant_mode;

  int fused_prefill;
  bool fp8_prefill, fp4_output;

  bool speculative, variable_drafts;
  int max_draft_length;

  bool mla;
  int q_lora_rank, kv_lora_rank, qk_nope_head_dim, qk_rope_head_dim, v_head_dim;

  int tp_size, tp_rank, cp_size, cp_rank;
  std::vector<int> cp_group;

  bool rotates() const {
    using enum Position;
    return position == kGptj || position == kNeox || position == kLongRope || position == kYarn || position == kMRope;
  }
  bool has_alibi() const { return position == Position::kAlibi || position == Position::kScaledAlibi; }
  bool has_vision() const { return vision_start >= 0; }
  bool has_custom_mask() const { return mask == MaskType::kCustom; }
  bool has_bool_mask() const { return has_custom_mask() && has_full_mask; }
  bool has_pages() const { return cached && paged; }
  bool has_linear_cache() const { return cached && !paged; }
  bool has_quantized_cache() const { return cached && (quant_mode & (kInt8Cache | kFp8Cache)) != 0; }
  bool computes_in_fp8() const { return fp8_prefill && fused_prefill != 0; }

  Type cache_type() const {
    return (quant_mode & kInt8Cache) != 0 ? Type::kInt8 : (quant_mode & kFp8Cache) != 0 ? Type::kFloat8 : type;
  }
  Type output_type() const { return fp4_output ? Type::kFloat4 : computes_in_fp8() ? Type::kFloat8 : type; }

  // The heads that this rank attends with: all of the layer's, unless cp_size shares them out.
  Size own_heads() const { return heads / cp_size; }
  Size own_kv_heads() const { return (Size{kv_heads} + cp_size - 1) / cp_size; }
  Size first_own_head() const { return cp_rank * own_heads(); }
  Size first_own_kv_head() const { return Size{cp_rank} * kv_heads / cp_size; }
};

inline DType dtype_of(Type type) { return Buffer{.type = type}.dtype(); }

// Refuses fields that do not go together.
void check(const Settings& settings);

// As the arguments of tensorrt_llm.functional.gpt_attention are called.
inline constexpr auto kQkv = "qkv", kK = "k", kV = "v";
inline constexpr auto kBoolMask = "attention_mask", kPackedMask = "attention_packed_mask";
inline constexpr auto kLengths = "sequence_length", kHostPastLengths = "host_past_key_value_lengths";
inline constexpr auto kWindows = "host_max_attention_window_sizes", kSinkTokens = "host_sink_token_length";
inline constexpr auto kContextLengths = "context_lengths", kHostContextLengths = "host_context_lengths";
inline constexpr auto kIndirection = "cache_indirection", kRequestTypes = "host_request_types";
inline constexpr auto kBlockOffsets = "kv_cache_block_offsets", kHostBlockOffsets = "host_kv_cache_block_offsets";
inline constexpr auto kPoolPointers = "host_kv_cache_pool_pointers", kPoolMapping = "host_kv_cache_pool_mapping";
inline constexpr auto kPastCache = "past_key_value";
inline constexpr auto kQuantScale = "kv_orig_quant_scale", kDequantScale = "kv_quant_orig_scale";
inline constexpr auto kFp8Scale = "attention_output_orig_quant_scale", kFp4Scale = "attention_output_sf_scale";
inline constexpr auto kFrequencies = "rotary_inv_freq", kRopeTable = "rotary_cos_sin";
inline constexpr auto kLongFrequencies = "long_rope_rotary_inv_freq", kLongRopeTable = "long_rope_rotary_cos_sin";
inline constexpr auto kMRopeTables = "mrope_rotary_cos_sin", kMRopeDeltas = "mrope_position_deltas";
inline constexpr auto kSlopes = "alibi_slopes", kRelativeBias = "relative_attention_bias", kLogn = "logn_scaling";
inline constexpr auto kCrossKv = "cross_kv", kLongestEncoder = "cross_kv_length";
inline constexpr auto kEncoderLengths = "encoder_input_lengths", kBias = "qkv_bias";
inline constexpr auto kDraftLengths = "spec_decoding_generation_lengths", kDraftMask = "spec_decoding_packed_mask";
inline constexpr auto kDraftDepths = "spec_decoding_position_offsets", kUsesDrafts = "spec_decoding_use";
inline constexpr auto kKnobs = "host_runtime_perf_knobs", kProgress = "host_context_progress", kSkip = "skip_attn";

inline constexpr auto kOutput = "output", kOutputScales = "output_scales", kPresentCache = "present_key_value";

}  // namespace foveal::trt::gpt
