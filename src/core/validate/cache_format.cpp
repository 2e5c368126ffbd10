// The pools of a cache, in each of its formats.
#include <cstdint>

#include "core/errors.h"
#include "core/validate/validator.h"
#include "rules/block_format.h"

namespace foveal::core {
namespace {

using rules::Record584Format;
using rules::Record656Format;

constexpr std::int64_t kRecordValueChannels = 512;

void check_aligned_rows(const char* name, const Tensor& pool) {
  std::uint64_t offsets = reinterpret_cast<std::uintptr_t>(pool.data);
  for (int axis = 0; axis < 3; ++axis) offsets |= pool.shape[axis] > 1 ? pool.strides[axis] : 0;
  if (is_empty(pool) || (offsets % rules::kBlockRowAlignment == 0 && pool.strides[3] == 1)) return;
  refuse(name, " starts at address ", pool.data, " and has strides ", strides_of(pool),
         "; with block scales, rows must be contiguous and aligned to ", rules::kBlockRowAlignment, " bytes");
}

}  // namespace

// FlashMLA gives records the dtype of their codes. A plain cache's rows would have D of them.
bool holds_records(const Tensor& pool, std::int64_t dim) {
  if (pool.dtype != DType::kFloat8E4M3) return pool.dtype == DType::kUInt8;
  const std::int64_t bytes = size_of(pool, kChannelAxis);
  return (bytes == Record656Format::kBytes || bytes == Record584Format::kBytes) && bytes != dim;
}

Axis Validator::stored_channels() const {
  const Tensor& k = cache_->k;
  if (k.dtype == DType::kFloat4E2M1x2) {
    if (sizes_.dim % rules::kNvfp4Block == 0) return {"D / 2", sizes_.dim / 2};
    refuse("cache.k has dtype ", k.dtype, ", but a head has ", sizes_.dim, " channels; NVFP4 needs a multiple of 16");
  }
  if (!holds_records(k, sizes_.dim)) return dim();
  if (sizes_.dim == Record656Format::kChannels) return {"a record's bytes", Record656Format::kBytes};
  if (sizes_.dim == Record584Format::kChannels) return {"a record's bytes", Record584Format::kBytes};
  refuse<TypeError>("cache.k has dtype ", k.dtype, " and shape ", shape_of(k),
                    ", as DeepSeek's records do, but a head has ", sizes_.dim,
                    " channels rather than 576 or 512; for a plain FP8 cache, view its bytes as its dtype");
}

void Validator::check_block_formats() const {
  const KVCache& cache = *cache_;
  const bool nvfp4 = cache.k.dtype == DType::kFloat4E2M1x2, records = holds_records(cache.k, sizes_.dim);
  if (!nvfp4 && (cache.k_block_scales || cache.v_block_scales)) {
    refuse(cache.k_block_scales ? "cache.k_block_scales" : "cache.v_block_scales", " is given, but cache.k has dtype ",
           cache.k.dtype, "; it must be ", DType::kFloat4E2M1x2, " to have block scales");
  }
  if (!nvfp4 && !records) return;
  if (cache.second_k || cache.second_v) refuse("a second pool is given, but a cache with block scales has only one");
  check_aligned_rows("cache.k", cache.k);
  check_aligned_rows("cache.v", cache.v);
  records ? check_records() : check_nvfp4_scales();
}

void Validator::check_nvfp4_scales() const {
  const KVCache& cache = *cache_;
  if (sizes_.v_dim % rules::kNvfp4Block != 0) {
    refuse("cache.v has ", sizes_.v_dim, " channels per head; NVFP4 needs a multiple of 16");
  }
  const auto check = [&](const char* name, const Tensor& scales, Axis blocks) {
    checks_.check(name, scales, {DType::kFloat8E4M3},
                  {{"pages", cache.k.shape[0]}, {"page size", cache.k.shape[1]}, kv_heads(), blocks});
    if (tensors_.k) check_writable(name, scales);
  };
  check("cache.k_block_scales", cache.k_block_scales, {"D / 16", sizes_.dim / rules::kNvfp4Block});
  if (!sizes_.latent) {
    check("cache.v_block_scales", cache.v_block_scales, {"Dv / 16", sizes_.v_dim / rules::kNvfp4Block});
  } else if (cache.v_block_scales) {
    refuse("cache.v_block_scales is given, but cache.v is a view of cache.k; leave it out");
  }
}

void Validator::check_records() const {
  const KVCache& cache = *cache_;
  if (sizes_.kv_heads != 1) refuse("cache.k has ", sizes_.kv_heads, " heads; a cache of records has one");
  if (!sizes_.latent || sizes_.v_dim != kRecordValueChannels) {
    refuse("cache.k holds records, so cache.v must be the view cache.k[..., :512], with no table of its own");
  }
  if (cache.k_scale) refuse("cache.k_scale is given, but records hold their own scales; leave it out");
  if (sizes_.dim == Record584Format::kChannels && cache.k.shape[1] > 1 &&
      cache.k.strides[1] != Record584Format::kBytes) {
    refuse("cache.k has strides ", strides_of(cache.k), "; a page of these records must be contiguous");
  }
}

}  // namespace foveal::core
