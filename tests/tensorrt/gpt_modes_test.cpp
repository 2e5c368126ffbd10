// Every mode of GPTAttention runs prefill and then decode, and agrees with the model.
#include "gpt_server.h"

namespace foveal::trt::model {

const std::vector<Scenario>& scenarios() {
  const auto set = [](const char* field, double value) {
    return (testing::Message() << field << ' ' << value << ' ').GetString();
  };
  const auto position = [&](int type) { return set("position_embedding_type", type); };
  const auto rope = [&](int type) { return position(type) + set("rotary_embedding_dim", 16); };
  const auto mask = [&](int type) { return set("mask_type", type); };
  const std::string padded = "remove_input_padding 0 ", linear = "paged_kv_cache 0 ", uncached = "use_cache 0 ";
  const std::string float32 = "type_id 0 ", bfloat16 = "type_id 7 ", biased = "qkv_bias_enabled 1 ", neox = rope(kNeox);
  const std::string dynamic =
      neox + "rotary_embedding_scale_type 2 rotary_embedding_scale 3 rotary_embedding_max_positions 22 ";
  const std::string long_rope =
      rope(kLongRope) + "rotary_embedding_scale_type 3 rotary_embedding_original_max_positions 22 ";
  const std::string mrope = rope(kMRope) + "rotary_embedding_scale_type 6 ";
  const std::string streaming = "pos_shift_enabled 1 dense_context_fmha 1 ", cross = "do_cross_attention 1 ";
  const std::string full_mask = mask(kCustom) + "has_full_attention_mask 1 ", unfused_prefill = "context_fmha_type 0 ";
  const std::string drafts = "is_spec_decoding_enabled 1 ",
                    variable = drafts + "spec_decoding_is_generation_length_variable 1 ";
  const std::string int8_cache = set("kv_cache_quant_mode", kInt8Cache),
                    fp8_cache = set("kv_cache_quant_mode", kFp8Cache);
  const std::string fp8 = "use_fp8_context_fmha 1 ", fp4 = "fuse_fp4_quant 1 ";

  static const std::vector<Scenario> all{
      {.name = "Paged"},
      {.name = "MixedChunks",
       .changes = neox,
       .prompts = {150, 5, 40, 77},
       .chunks = 2,
       .staggered = true,
       .capacity = 160,
       .window = 160,
       .table_rows = 160},
      {.name = "SecondaryPool", .changes = bfloat16, .chunks = 2, .offloads = true},
      {.name = "PaddedPaged", .changes = padded + neox, .chunks = 2},
      {.name = "PackedLinear", .changes = linear + float32, .chunks = 2},
      {.name = "PaddedLinearCopied", .changes = padded + linear, .aliases = false},
      {.name = "PackedUncached", .changes = uncached + neox, .decodes = 0, .window = 12},
      {.name = "PaddedUncached",
       .changes = uncached + padded + linear + mask(kPadding),
       .decodes = 0,
       .aliases = false},
      {.name = "UnfusedWithBias", .changes = "unfuse_qkv_gemm 1 num_kv_heads 1 " + biased + neox, .staggered = true},
      {.name = "ScaleAndSoftcap", .changes = "q_scaling 0.25 attn_logit_softcapping_scale 5 num_kv_heads 4 " + float32},

      {.name = "Gptj", .changes = rope(kGptj) + biased},
      {.name = "YarnBeyondItsTable",
       .changes = rope(kYarn) + "rotary_embedding_scale_type 5",
       .chunks = 2,
       .table_rows = 24},
      {.name = "LongRope", .changes = long_rope, .staggered = true},
      {.name = "PaddedLongRope", .changes = long_rope + padded},
      {.name = "DynamicNtk", .changes = dynamic, .chunks = 2, .staggered = true},
      {.name = "PaddedUncachedDynamicNtk", .changes = dynamic + padded + uncached, .decodes = 0},
      {.name = "MRope", .changes = mrope, .chunks = 2, .staggered = true},
      {.name = "MRopeWithBeams", .changes = mrope, .beams = 2},
      {.name = "Vision", .changes = neox + "vision_start 3 vision_length 12 " + padded + linear},
      {.name = "Logn", .changes = neox + "use_logn_scaling 1", .chunks = 2},
      {.name = "AlibiOnATensorParallelRank", .changes = position(kAlibi) + "tp_size 3 tp_rank 2", .staggered = true},
      {.name = "ScaledAlibi", .changes = position(kScaledAlibi) + float32},
      {.name = "RelativeTable", .changes = position(kRelative) + unfused_prefill + padded + linear},
      {.name = "RelativeBuckets", .changes = position(kRelative) + "max_distance 23", .chunks = 2},

      {.name = "PaddingMask", .changes = mask(kPadding), .window = 12},
      {.name = "SlidingWindow", .changes = mask(kSlidingWindow), .chunks = 2, .window = 12},
      {.name = "Bidirectional", .changes = mask(kBidirectional) + position(kChatGlm) + padded},
      {.name = "UncachedGlm", .changes = mask(kGlm) + uncached, .decodes = 0},
      {.name = "BlockSparse", .changes = mask(kBlockSparse), .staggered = true},
      {.name = "SharedBlockSparse",
       .changes = mask(kBlockSparse) + "block_sparse_homo_head_pattern 1 block_sparse_vertical_stride 3"},
      {.name = "PackedMask",
       .changes = mask(kCustom),
       .prompts = {130, 5, 270},
       .decodes = 1,
       .capacity = 272,
       .window = 272},
      {.name = "FullMask", .changes = full_mask, .chunks = 2, .staggered = true},
      {.name = "FullMaskInPackedPrefill",
       .changes = full_mask + unfused_prefill,
       .prompts = {70, 5, 66},
       .capacity = 80,
       .window = 80},
      {.name = "FullMaskInPaddedPrefill", .changes = full_mask + unfused_prefill + padded},

      {.name = "LinearRing", .changes = linear + neox, .chunks = 3, .decodes = 14, .capacity = 16, .window = 16},
      {.name = "PagedRingWithASmallerWindow", .chunks = 2, .staggered = true, .capacity = 16, .window = 11},
      {.name = "SinkTokens", .changes = neox, .chunks = 2, .capacity = 24, .window = 19, .sink_tokens = 3},
      {.name = "StreamingLlm",
       .changes = streaming + neox + linear,
       .capacity = 16,
       .window = 16,
       .sink_tokens = 4,
       .table_rows = 24},
      {.name = "StreamingDynamicNtk", .changes = streaming + dynamic, .capacity = 40, .window = 32, .sink_tokens = 4},

      {.name = "LinearBeams", .changes = linear + padded + neox, .decodes = 5, .beams = 3},
      {.name = "PagedBeams", .decodes = 4, .staggered = true, .beams = 3},
      {.name = "BeamsInALinearRing", .changes = linear, .decodes = 20, .capacity = 8, .window = 8, .beams = 2},
      {.name = "BeamsWithOneMoreBlock",
       .decodes = 24,
       .capacity = 24,
       .window = 10,
       .sink_tokens = 2,
       .beams = 2,
       .indirection_slots = 10},
      {.name = "BeamsWithAShortIndirection", .decodes = 12, .window = 8, .beams = 2, .indirection_slots = 8},

      {.name = "Drafts", .changes = drafts + neox, .staggered = true, .draft_length = 5},
      {.name = "VariableDrafts",
       .changes = variable + dynamic,
       .staggered = true,
       .capacity = 96,
       .window = 96,
       .draft_length = 40},
      {.name = "PaddedVariableDrafts", .changes = variable + neox + padded + linear, .window = 12, .draft_length = 6},
      {.name = "VariableDraftsWithAFullMask", .changes = variable + full_mask, .draft_length = 6},

      {.name = "Cross", .changes = cross + biased, .prompts = {4, 9, 1}, .staggered = true},
      {.name = "CrossInMaskedChunks", .changes = cross + full_mask, .chunks = 3, .staggered = true},
      {.name = "PaddedLinearCross", .changes = cross + padded + linear + int8_cache, .chunks = 2},
      {.name = "UncachedCross", .changes = cross + uncached + mask(kCustom), .decodes = 0},
      {.name = "CrossWithDrafts", .changes = cross + drafts, .draft_length = 4},

      {.name = "Int8Cache", .changes = int8_cache + neox, .chunks = 2, .staggered = true},
      {.name = "LinearFp8Cache", .changes = fp8_cache + linear + bfloat16, .aliases = false},
      {.name = "Fp8", .changes = fp8 + fp8_cache + neox, .staggered = true},
      {.name = "Fp8WithoutFusedPrefill", .changes = fp8 + unfused_prefill},
      {.name = "Fp4", .changes = fp4, .prompts = {21, 140, 40}, .staggered = true, .capacity = 144, .window = 144},
      {.name = "PaddedFp4FromFp8", .changes = fp4 + fp8 + padded + linear, .prompts = {21, 5, 50}},
  };
  return all;
}

namespace {

class GptMode : public testing::TestWithParam<Scenario> {};

TEST_P(GptMode, AgreesWithTheModel) { Server(GetParam()).serve(); }

INSTANTIATE_TEST_SUITE_P(, GptMode, testing::ValuesIn(scenarios()), [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace foveal::trt::model
