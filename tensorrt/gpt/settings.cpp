#include "gpt/settings.h"

#include <cmath>
#include <set>

#include "plugin/errors.h"

namespace foveal::trt::gpt {
namespace {

void check_heads(const Settings& s) {
  if (s.type != Type::kFloat32 && s.type != Type::kFloat16 && s.type != Type::kBFloat16) {
    refuse("type_id is ", int(s.type), "; it must be 0 for float32, 1 for float16 or 7 for bfloat16");
  }
  if (s.heads % s.kv_heads != 0) {
    refuse("num_heads is ", s.heads, "; it must be a multiple of num_kv_heads, which is ", s.kv_heads);
  }
  if (!std::isfinite(1 / s.q_scaling)) refuse("q_scaling is ", s.q_scaling, "; scores are divided by it");
  if (s.tp_rank >= s.tp_size) refuse("tp_rank is ", s.tp_rank, "; it must be below tp_size, which is ", s.tp_size);
  if (s.mla) refuse("is_mla_enabled is 1; it must be 0, since TensorRT-LLM's GPTAttention has no MLA either");
}

void check_positions(const Settings& s) {
  if (!s.rotates() && s.rope_dim != 0) {
    refuse("rotary_embedding_dim is ", s.rope_dim, "; it must be 0, since position_embedding_type ", int(s.position),
           " is no RoPE");
  }
  if (s.rotates() && (s.rope_dim == 0 || s.rope_dim % 2 != 0 || s.rope_dim > s.head_size)) {
    refuse("rotary_embedding_dim is ", s.rope_dim, "; with RoPE it must be even, and from 2 to head_size, which is ",
           s.head_size);
  }
  if (s.rotates() && s.scaling == Scaling::kDynamic && (s.rope_base <= 0 || s.rope_scale <= 0 || s.max_positions < 1)) {
    refuse("rotary_embedding_base, rotary_embedding_scale and rotary_embedding_max_positions are ", s.rope_base, ", ",
           s.rope_scale, " and ", s.max_positions, "; dynamic scaling needs them positive");
  }
  if (s.has_vision() && s.position != Position::kNeox) {
    refuse("vision_start is ", s.vision_start, "; it must be -1, unless position_embedding_type is 2 for NeoX");
  }
  if (s.has_vision() != (s.vision_length >= 0)) {
    refuse("vision_start is ", s.vision_start, " and vision_length is ", s.vision_length,
           "; both must be -1, or neither");
  }
}

void check_cross_attention(const Settings& s) {
  const auto check_off = [&](bool on, const char* field, int value) {
    if (on) refuse(field, " is ", value, " with do_cross_attention, whose queries have no position among the keys");
  };
  check_off(s.position != Position::kLearned && s.position != Position::kChatGlm, "position_embedding_type",
            int(s.position));
  check_off(s.mask == MaskType::kBlockSparse, "mask_type", int(s.mask));
  check_off(s.logn, "use_logn_scaling", 1);
}

void check_block_sparse(const Settings& s) {
  if (s.block_size >= 1 && s.local_blocks >= 0 && s.vertical_stride >= 1) return;
  refuse("block_sparse_block_size, block_sparse_num_local_blocks and block_sparse_vertical_stride are ", s.block_size,
         ", ", s.local_blocks, " and ", s.vertical_stride, "; they must be at least 1, 0 and 1");
}

void check_storage(const Settings& s) {
  if (s.has_pages() && s.tokens_per_block < 1) {
    refuse("tokens_per_block is ", s.tokens_per_block, "; with paged_kv_cache it must be at least 1");
  }
  if ((s.quant_mode & kFp4Cache) != 0 || ((s.quant_mode & kInt8Cache) != 0 && (s.quant_mode & kFp8Cache) != 0)) {
    refuse("kv_cache_quant_mode is ", s.quant_mode, "; a cache is INT8 (", kInt8Cache, "), FP8 (", kFp8Cache,
           ") or neither, and never FP4 (", kFp4Cache, ")");
  }
  if (s.fp4_output && s.head_size % kNvfp4Block != 0) {
    refuse("head_size is ", s.head_size, "; with fuse_fp4_quant it must be a multiple of ", kNvfp4Block);
  }
}

void check_context_parallelism(const Settings& s) {
  if (std::ssize(s.cp_group) != s.cp_size || std::ssize(std::set(s.cp_group.begin(), s.cp_group.end())) != s.cp_size) {
    refuse("cp_group has ", s.cp_group.size(), " entries; it must list ", s.cp_size,
           " different ranks, as cp_size says");
  }
  if (s.heads % s.cp_size != 0 || (s.kv_heads % s.cp_size != 0 && s.cp_size % s.kv_heads != 0)) {
    refuse("cp_size is ", s.cp_size, "; it must divide num_heads, which is ", s.heads,
           ", and divide or be a multiple of num_kv_heads, which is ", s.kv_heads);
  }
  const auto check_is = [&](bool value, bool wanted, const char* field) {
    if (value != wanted) refuse(field, " is ", value, "; with a cp_size of ", s.cp_size, " it must be ", wanted);
  };
  check_is(s.packed, true, "remove_input_padding");
  check_is(s.cross, false, "do_cross_attention");
  check_is(s.has_bool_mask(), false, "has_full_attention_mask");
  check_is(s.fp4_output, false, "fuse_fp4_quant");
}

}  // namespace

void check(const Settings& s) {
  check_heads(s);
  check_positions(s);
  check_storage(s);
  if (s.cross) check_cross_attention(s);
  if (s.mask == MaskType::kBlockSparse) check_block_sparse(s);
  if (s.cp_rank >= s.cp_size) refuse("cp_rank is ", s.cp_rank, "; it must be below cp_size, which is ", s.cp_size);
  if (s.cp_size > 1) check_context_parallelism(s);
}

}  // namespace foveal::trt::gpt
