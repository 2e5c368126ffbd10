// GPTAttention's fields, inputs and outputs, in TensorRT-LLM's order. N counts sequences, each beam as one, and T is
// the type that type_id names.
#include "gpt/plugin.h"

namespace foveal::trt::gpt {
namespace {

using S = Settings;

std::vector<FieldOf<S>> fields() {
  constexpr FieldType kInt8 = FieldType::kInt8, kInt32 = FieldType::kInt32, kFloat = FieldType::kFloat32;
  constexpr Limits kAnyValue{}, kOrOff{.least = -1}, kHeads{1, 1 << 16};
  constexpr auto kInTables = "Not read: the tables hold it.", kOfMla = "Not read: it belongs to MLA.";
  return {
      {&S::layer, {"layer_idx", kInt32, kNotNegative, "The layer's entry in the windows and in the pool mapping."}},
      {&S::heads, {"num_heads", kInt32, kHeads, "H, on this tensor-parallel rank."}},
      {&S::vision_start, {"vision_start", kInt32, kOrOff, "CogVLM: the position before the image's tokens, or -1."}},
      {&S::vision_length, {"vision_length", kInt32, kOrOff, "How many tokens share the next position, or -1."}},
      {&S::kv_heads, {"num_kv_heads", kInt32, kHeads, "Hkv, on this tensor-parallel rank."}},
      {&S::unsplit_kv_heads, {"num_kv_heads_origin", kInt32, kAnyValue, "Not read: `num_kv_heads` suffices."}},
      {&S::head_size, {"head_size", kInt32, {1, kLargestHead}, "D."}},
      {&S::unidirectional, {"unidirectional", kInt32, {1, 1}, "Always 1; `mask_type` chooses the mask."}},
      {&S::q_scaling, {"q_scaling", kFloat, kAnyValue, "The scale is 1 / (q_scaling sqrt(D))."}},
      {&S::softcap, {"attn_logit_softcapping_scale", kFloat, kNotNegative, "The softcap, or 0."}},
      {&S::position,
       {"position_embedding_type",
        kInt8,
        {0, 9},
        "Learned, GPT-J, NeoX, LongRoPE, ALiBi, scaled ALiBi, relative, ChatGLM, YaRN, M-RoPE."}},
      {&S::rope_dim, {"rotary_embedding_dim", kInt32, {0, kLargestHead}, "R, or 0 without RoPE."}},
      {&S::rope_base, {"rotary_embedding_base", kFloat, kAnyValue, "Theta, for dynamic scaling."}},
      {&S::scaling,
       {"rotary_embedding_scale_type", kInt8, {0, 6}, "2 is dynamic NTK. The tables hold every other scaling."}},
      {&S::rope_scale, {"rotary_embedding_scale", kFloat, kAnyValue, "The factor of dynamic scaling."}},
      {&S::short_magnitude, {"rotary_embedding_short_m_scale", kFloat, kAnyValue, kInTables}},
      {&S::long_magnitude, {"rotary_embedding_long_m_scale", kFloat, kAnyValue, kInTables}},
      {&S::max_positions, {"rotary_embedding_max_positions", kInt32, kAnyValue, "Dynamic scaling starts beyond it."}},
      {&S::original_max_positions,
       {"rotary_embedding_original_max_positions", kInt32, kAnyValue,
        "A longer prompt selects LongRoPE's long table."}},
      {&S::tp_size, {"tp_size", kInt32, kPositive, "Tensor-parallel ranks."}},
      {&S::tp_rank, {"tp_rank", kInt32, kNotNegative, "This one. `alibi_slopes` are already its own."}},
      {&S::unfused, {"unfuse_qkv_gemm", kInt8, kFlag, "q, k and v are three inputs."}},
      {&S::logn, {"use_logn_scaling", kInt8, kFlag, "q is multiplied by a table of positions."}},
      {&S::fused_prefill,
       {"context_fmha_type",
        kInt8,
        {0, 2},
        "At 0 nothing is FP8, and prefill reads `attention_mask` if there is one."}},
      {&S::quant_mode, {"kv_cache_quant_mode", kInt32, kNotNegative, "Bit 6 makes the cache INT8, and bit 7 FP8."}},
      {&S::packed, {"remove_input_padding", kInt8, kFlag, "Tokens are packed."}},
      {&S::mask,
       {"mask_type", kInt32, {0, 6}, "Padding, causal, sliding window, bidirectional, GLM, block-sparse, custom."}},
      {&S::block_size, {"block_sparse_block_size", kInt32, kAnyValue, "Tokens to a block of the sparse mask."}},
      {&S::heads_share_blocks, {"block_sparse_homo_head_pattern", kInt32, kFlag, "All heads see the same blocks."}},
      {&S::local_blocks, {"block_sparse_num_local_blocks", kInt32, kAnyValue, "The nearest blocks, all seen."}},
      {&S::vertical_stride, {"block_sparse_vertical_stride", kInt32, kAnyValue, "One of this many others is seen."}},
      {&S::paged, {"paged_kv_cache", kInt32, kFlag, "The cache is paged, not linear."}},
      {&S::tokens_per_block, {"tokens_per_block", kInt32, kAnyValue, "The size of a page."}},
      {&S::type, {"type_id", kInt32, {0, 7}, "T: 0 is float32, 1 float16 and 7 bfloat16."}},
      {&S::max_context_length, {"max_context_length", kInt32, kAnyValue, "Not read: the shapes say as much."}},
      {&S::has_bias, {"qkv_bias_enabled", kInt8, kFlag, "A bias is added to q, k and v."}},
      {&S::cross, {"do_cross_attention", kInt8, kFlag, "k and v come from an encoder."}},
      {&S::max_distance, {"max_distance", kInt32, kNotNegative, "Of the relative bias's buckets; 0 for a full table."}},
      {&S::position_shift, {"pos_shift_enabled", kInt8, kFlag, "Keys are stored unrotated, as in StreamingLLM."}},
      {&S::dense_prefill, {"dense_context_fmha", kInt8, kFlag, "Prefill has no window."}},
      {&S::paged_prefill, {"use_paged_context_fmha", kInt8, kFlag, "Not read: prefill always sees the cache."}},
      {&S::fp8_prefill, {"use_fp8_context_fmha", kInt8, kFlag, "Prefill multiplies in FP8, and the output is FP8."}},
      {&S::has_full_mask, {"has_full_attention_mask", kInt8, kFlag, "A custom mask is also given as bools."}},
      {&S::cached, {"use_cache", kInt32, kFlag, "Without a cache there is no decode."}},
      {&S::speculative, {"is_spec_decoding_enabled", kInt8, kFlag, "Decode may take a tree of tokens."}},
      {&S::variable_drafts, {"spec_decoding_is_generation_length_variable", kInt8, kFlag, "Trees differ in size."}},
      {&S::max_draft_length,
       {"spec_decoding_max_generation_length", kInt32, kAnyValue, "Not read: the shapes say as much."}},
      {&S::mla, {"is_mla_enabled", kInt8, kFlag, "1 is refused, as it is by TensorRT-LLM."}},
      {&S::q_lora_rank, {"q_lora_rank", kInt32, kAnyValue, kOfMla}},
      {&S::kv_lora_rank, {"kv_lora_rank", kInt32, kAnyValue, kOfMla}},
      {&S::qk_nope_head_dim, {"qk_nope_head_dim", kInt32, kAnyValue, kOfMla}},
      {&S::qk_rope_head_dim, {"qk_rope_head_dim", kInt32, kAnyValue, kOfMla}},
      {&S::v_head_dim, {"v_head_dim", kInt32, kAnyValue, kOfMla}},
      {&S::fp4_output, {"fuse_fp4_quant", kInt8, kFlag, "The output is NVFP4."}},
      {&S::skippable, {"skip_attn", kInt8, kFlag, "An input may turn the layer off."}},
      {&S::cp_size, {"cp_size", kInt32, kPositive, "Ranks that share each request's tokens, by Ulysses."}},
      {&S::cp_rank, {"cp_rank", kInt32, kNotNegative, "This one, among them."}},
      {&S::cp_group, {"cp_group", kInt32, kNotNegative, "Their ranks in TensorRT-LLM's session."}},
  };
}

// When an input or an output is present.
struct When {
  const char* text = "";
  bool (*holds)(const S&) = nullptr;
};

constexpr When kAlways{};
constexpr When kUnfused{"unfuse_qkv_gemm", [](const S& s) { return s.unfused; }};
constexpr When kCustom{"a custom mask", [](const S& s) { return s.has_custom_mask(); }};
constexpr When kFullCustom{"a custom mask and has_full_attention_mask", [](const S& s) { return s.has_bool_mask(); }};
constexpr When kCached{"use_cache", [](const S& s) { return s.cached; }};
constexpr When kPaged{"a paged cache", [](const S& s) { return s.has_pages(); }};
constexpr When kLinear{"a linear cache", [](const S& s) { return s.has_linear_cache(); }};
constexpr When kQuantized{"a cache of 8 bits", [](const S& s) { return s.has_quantized_cache(); }};
constexpr When kFp8{"use_fp8_context_fmha", [](const S& s) { return s.fp8_prefill; }};
constexpr When kFp4{"fuse_fp4_quant", [](const S& s) { return s.fp4_output; }};
constexpr When kRope{"any RoPE", [](const S& s) { return s.rotates(); }};
constexpr When kLongRope{"LongRoPE", [](const S& s) { return s.position == Position::kLongRope; }};
constexpr When kMRope{"M-RoPE", [](const S& s) { return s.position == Position::kMRope; }};
constexpr When kAlibi{"ALiBi", [](const S& s) { return s.has_alibi(); }};
constexpr When kRelative{"a relative bias", [](const S& s) { return s.position == Position::kRelative; }};
constexpr When kCross{"do_cross_attention", [](const S& s) { return s.cross; }};
constexpr When kPacked{"remove_input_padding", [](const S& s) { return s.packed; }};
constexpr When kBiased{"qkv_bias_enabled", [](const S& s) { return s.has_bias; }};
constexpr When kSpeculative{"is_spec_decoding_enabled", [](const S& s) { return s.speculative; }};
constexpr When kSkippable{"skip_attn", [](const S& s) { return s.skippable; }};
constexpr When kLognScaled{"use_logn_scaling", [](const S& s) { return s.logn; }};

PortOf<S> on_device(When when, const char* name, Type type, const char* shape) {
  return {{name, {type}, shape, when.text}, when.holds};
}

PortOf<S> on_host(When when, const char* name, Type type, const char* shape) {
  PortOf<S> row = on_device(when, name, type, shape);
  row.port.on_host = true;
  return row;
}

// In T, unless the fields choose one of the `narrow` types.
PortOf<S> floats(
    When when, const char* name, const char* shape, std::vector<Type> narrow = {},
    Type (*type)(const S&) = [](const S& s) { return s.type; }) {
  narrow.insert(narrow.begin(), {Type::kFloat32, Type::kFloat16, Type::kBFloat16});
  return {{name, narrow, shape, when.text}, when.holds, type};
}

PortOf<S> linear_cache(const char* name) {
  return floats(kLinear, name, "[N, 2, Hkv, capacity, D]", {Type::kInt8, Type::kFloat8},
                [](const S& s) { return s.cache_type(); });
}

std::vector<PortOf<S>> inputs() {
  using enum Type;
  return {
      floats(kAlways, kQkv, "[N, S, (H + 2 Hkv) D], or packed as [tokens, (H + 2 Hkv) D]. Unfused, only q."),
      floats(kUnfused, kK, "[N, S, Hkv D], or packed"),
      floats(kUnfused, kV, "[N, S, Hkv D], or packed"),
      on_device(kFullCustom, kBoolMask, kBool, "[tokens, keys]"),
      on_device(kCustom, kPackedMask, kInt32, "prefill's mask, in TensorRT-LLM's layout of bits"),
      on_device(kCached, kLengths, kInt32, "[N]: all tokens, new ones included"),
      on_host(kCached, kHostPastLengths, kInt32, "[N]: upper bounds, which in prefill include the new tokens"),
      on_host(kAlways, kWindows, kInt32, "[layers]"),
      on_host(kAlways, kSinkTokens, kInt32, "[1]"),
      on_device(kAlways, kContextLengths, kInt32, "[N]: in prefill the chunk's tokens, and in decode the prompt's"),
      on_device(kCached, kIndirection, kInt32, "[decode requests, beams, slots]"),
      on_host(kAlways, kRequestTypes, kInt32, "[N]: 0 for prefill, and then 1 for decode"),
      on_device(kPaged, kBlockOffsets, kInt32, "[pools, N, 2, blocks]"),
      on_host(kPaged, kHostBlockOffsets, kInt32, "not read"),
      on_host(kPaged, kPoolPointers, kInt64, "[pools, 2]: the primary and the secondary pool"),
      on_host(kPaged, kPoolMapping, kInt32, "[layers, 2]: a pool, and the layer's index in it"),
      linear_cache(kPastCache),
      on_device(kQuantized, kQuantScale, kFloat32, "not read: the next one's reciprocal"),
      on_device(kQuantized, kDequantScale, kFloat32, "[1]"),
      on_device(kFp8, kFp8Scale, kFloat32, "[1]"),
      on_device(kFp4, kFp4Scale, kFloat32, "[1]"),
      on_device(kRope, kFrequencies, kFloat32, "R / 2 values"),
      on_device(kRope, kRopeTable, kFloat32, "R values for each position"),
      floats(kAlibi, kSlopes, "H values, with any scale in them"),
      floats(kRelative, kRelativeBias, "[H, positions, positions], or [H, buckets]"),
      floats(kCross, kCrossKv, "[N, encoder tokens, 2 Hkv D], or packed"),
      on_device(kCross, kLongestEncoder, kInt32, "not read: its length is that of the longest encoder input"),
      on_device(kCross, kEncoderLengths, kInt32, "[N]"),
      on_host(kPacked, kHostContextLengths, kInt32, "[N]"),
      floats(kBiased, kBias, "(H + 2 Hkv) D values"),
      on_device(kSpeculative, kDraftLengths, kInt32, "[decode requests]"),
      on_device(kSpeculative, kDraftMask, kInt32, "[decode tokens, words]"),
      on_device(kSpeculative, kDraftDepths, kInt32, "[decode requests, most tokens]"),
      on_host(kSpeculative, kUsesDrafts, kInt32, "[1]"),
      on_device(kLongRope, kLongFrequencies, kFloat32, "R / 2 values"),
      on_device(kLongRope, kLongRopeTable, kFloat32, "R values for each position"),
      on_device(kMRope, kMRopeTables, kFloat32, "[prefill requests, R values for each position]"),
      on_device(kMRope, kMRopeDeltas, kInt32, "[decode requests, 1]"),
      on_host(kAlways, kKnobs, kInt64, "not read: sums are always float32, and keys split as the plan sees fit"),
      on_host(kAlways, kProgress, kInt64, "[1]: TensorRT-LLM's ContextProgress, or 0"),
      on_host(kSkippable, kSkip, kBool, "[1]"),
      on_device(kLognScaled, kLogn, kFloat32, "a value for each position"),
  };
}

std::vector<PortOf<S>> outputs() {
  return {
      floats(kAlways, kOutput, "[N, S, H D], or packed", {Type::kFloat8, Type::kFloat4},
             [](const S& s) { return s.output_type(); }),
      on_device(kFp4, kOutputScales, Type::kFloat8, "like the output, with rows rounded up to 128, and H D / 16 to 4"),
      linear_cache(kPresentCache),
  };
}

}  // namespace

std::size_t index_of_input(const Settings& settings, std::string_view name) {
  std::size_t index = 0;
  for (const PortOf<S>& row : inputs()) {
    if (row.port.name == name) break;
    if (!row.present || row.present(settings)) ++index;
  }
  return index;
}

}  // namespace foveal::trt::gpt

const foveal::trt::PluginSpec& foveal::trt::gpt_attention() {
  static const PluginSpec spec = describe<gpt::Plugin, gpt::Settings>(
      {"GPTAttention", "tensorrt_llm", PluginSpec::Interface::kV2,
       "Foveal implements the contract of TensorRT-LLM 1.2, the last release with this plugin", /*is_nvidias=*/true},
      gpt::fields(), gpt::inputs(), gpt::outputs());
  return spec;
}
