// Sol-Attn, and the options that its rule does not cover.
#include <cmath>
#include <limits>
#include <utility>

#include "core/errors.h"
#include "core/validate/validator.h"

namespace foveal::core {

void Validator::check_sol() const {
  constexpr std::int64_t kMostRanges = 64;
  const auto& [tau, keep] = options_.sparsity;
  if (keep && !tau) refuse("sparsity.keep is given without sparsity.tau; pass both");
  if (!tau) return;
  if (!(std::abs(*tau) <= std::numeric_limits<float>::max()))
    refuse("sparsity.tau is ", *tau, "; it must be finite in float32");
  if (keep) {
    const std::array shape{batch_or_one(), Axis{"ranges"}, Axis{"(begin, end)", 2}};
    checks_.check("sparsity.keep", keep, kIndexTypes, std::span(shape).last(keep.rank == 3 ? 3 : 2));
    check_count("sparsity.keep", size_of(keep, -2), "ranges", 0, kMostRanges);
  }

  const Mask& mask = options_.mask;
  const Tensor& dense = mask.dense;
  const auto varies = [&](int axis) { return size_of(dense, axis) > 1 && dense.strides[dense.rank + axis] != 0; };
  if (dense && (dense.dtype != DType::kBool || varies(-2) || varies(-3))) {
    refuse("sparsity is given beside a mask of dtype ", dense.dtype, " and shape ", shape_of(dense),
           "; it takes only key padding, as bool [B, 1, 1, Sk]");
  }
  const std::pair<const char*, bool> uncovered[] = {{"a cache", cache_ != nullptr},
                                                    {"an E4M3 q", kQuantizedInputs.contains(tensors_.q.dtype)},
                                                    {"causal", mask.causal.value_or(Causal::kNone) != Causal::kNone},
                                                    {"key_list", bool(mask.key_list.indices)},
                                                    {"softcap", options_.score.softcap != 0}};
  const char* other = option_by_position();
  for (const auto& [name, is_given] : uncovered) other = is_given ? name : other;
  if (other != nullptr)
    refuse("sparsity is given beside ", other, ", which Sol-Attn's rule does not cover; pass only one");
}

}  // namespace foveal::core
