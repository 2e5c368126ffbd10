// Tensors of 8 and 4 bits, and their scales.
#include "core/errors.h"
#include "core/validate/validator.h"
#include "rules/quantize.h"

namespace foveal::core {

void Validator::check_quantized_inputs() const {
  check_enumerator("precision", options_.quantization.precision, Precision::kInt8, "kNative, kEightBit, kFp8 or kInt8");
  const DType dtype = tensors_.q.dtype;
  if (!kQuantizedInputs.contains(dtype)) return;
  if (cache_ != nullptr) {
    refuse<TypeError>("q has dtype ", dtype, "; with a cache it must be float16, bfloat16 or float32, ",
                      "and only the cache may have 8 bits");
  }
  const auto check_absent = [&](const char* name, const Tensor& transform) {
    if (!transform) return;
    refuse(name, " is given, but q, k and v have dtype ", dtype, "; apply it before they are rounded, ",
           "or pass 16-bit tensors and a precision");
  };
  const Inputs& inputs = options_.inputs;
  check_absent("qkv_bias.q", inputs.qkv_bias.q);
  check_absent("qkv_bias.k", inputs.qkv_bias.k);
  check_absent("qkv_bias.v", inputs.qkv_bias.v);
  check_absent("qk_norm.q", inputs.qk_norm.q);
  check_absent("qk_norm.k", inputs.qk_norm.k);
  check_absent("qk_norm.v", inputs.qk_norm.v);
  check_absent("rope", options_.rope.table);
  check_absent("rope", options_.rope.cos);
  check_absent("logn", inputs.logn);
}

void Validator::check_out_layout() const {
  const Tensor& out = tensors_.out;
  const DTypes plain =
      kQuantizedInputs.contains(tensors_.q.dtype) ? DTypes{DType::kFloat16, DType::kBFloat16} : like_q();
  const bool nvfp4 = out.dtype == DType::kFloat4E2M1x2;
  if (nvfp4 && sizes_.v_dim % rules::kNvfp4Block != 0) {
    refuse("out has dtype ", out.dtype, ", but v has ", sizes_.v_dim, " channels per head; NVFP4 needs a multiple of ",
           rules::kNvfp4Block);
  }
  check_batched("out", out, plain | DTypes{DType::kFloat64} | kQuantizedOutputs,
                {batch(), rows(), heads(), nvfp4 ? Axis{"Dv / 2", sizes_.v_dim / 2} : v_dim()});
}

void Validator::check_block_scales() const {
  const Tensor &out = tensors_.out, &scales = options_.quantization.out_block_scales;
  const std::int64_t first_token = options_.quantization.first_out_token;
  if (out.dtype != DType::kFloat4E2M1x2) {
    if (!scales && first_token == 0) return;
    refuse(scales ? "out_block_scales" : "first_out_token", " is given, but out has dtype ", out.dtype, "; it must be ",
           DType::kFloat4E2M1x2, " to have block scales");
  }
  check_range("first_out_token", first_token, 0, kMaxCount);
  const auto blocks = round_up<i64>(sizes_.heads * sizes_.v_dim / rules::kNvfp4Block, rules::kNvfp4TileBlocks);
  checks_.check("out_block_scales", scales, {DType::kFloat8E4M3},
                {{"round_up(tokens, 128)"}, {"round_up(H Dv / 16, 4)", blocks}});
  const auto least = round_up<i64>(first_token + size_of(out, -4) * sizes_.q_rows, rules::kNvfp4TileTokens);
  if (scales.shape[0] < least) {
    refuse("out_block_scales has ", scales.shape[0], " rows; it must have at least ", least,
           ": one for each token, up to a multiple of ", rules::kNvfp4TileTokens);
  }
  check_contiguous("out_block_scales", scales);
}

void Validator::check_scales() const {
  const auto check = [&](const char* name, const Tensor& scale, const char* scaled_name, const Tensor& scaled,
                         std::initializer_list<Axis> shape) {
    if (!scale) return;
    if (bytes_of(scaled.dtype) > 1) {
      refuse(name, " is given, but ", scaled_name, " has dtype ", scaled.dtype,
             "; only a tensor of 8 bits or fewer has a scale, so leave it out");
    }
    checks_.check_broadcast(name, scale, {DType::kFloat32}, shape);
  };
  const Quantization& given = options_.quantization;
  const Tensor& of_q = given.qkv_scales.q;
  const bool by_kv_head = of_q.rank > 0 && of_q.rank <= 2 && size_of(of_q, -1) == sizes_.kv_heads;
  check("qkv_scales.q", of_q, "q", tensors_.q, {batch(), by_kv_head ? kv_heads() : heads()});
  check("qkv_scales.k", given.qkv_scales.k, "q", tensors_.q, {batch(), kv_heads()});
  check("qkv_scales.v", given.qkv_scales.v, "q", tensors_.q, {batch(), kv_heads()});
  check("out_scale", given.out_scale, "out", tensors_.out, {{"scales", 1}});
  if (cache_ == nullptr) return;
  check("cache.k_scale", cache_->k_scale, "cache.k", cache_->k, {kv_heads()});
  check("cache.v_scale", cache_->v_scale, "cache.v", cache_->v, {kv_heads()});
  // E4M3 has a usable range of its own, but INT8 without a scale would round every value to an integer.
  if (cache_->k.dtype == DType::kInt8 && (!cache_->k_scale || (!cache_->v_scale && !sizes_.latent))) {
    refuse("cache.k has dtype int8, but ", cache_->k_scale ? "cache.v_scale" : "cache.k_scale",
           " is absent; pass the largest magnitude that you expect, over 127");
  }
  if (cache_->v_scale && sizes_.latent) {
    refuse("cache.v_scale is given, but cache.v is a view of cache.k; leave it out, since cache.k_scale serves both");
  }
}

}  // namespace foveal::core
