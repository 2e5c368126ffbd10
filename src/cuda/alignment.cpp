#include "cuda/alignment.h"

#include <cstdint>

#include "rules/cache_format.h"

namespace foveal::cuda {

bool has_aligned_rows(const rules::View& view, int channels, rules::Element element) {
  if (!view.data && view.channel == 0) return true;
  const i64 bytes = rules::bytes_of(element);
  const auto address = static_cast<i64>(reinterpret_cast<std::uintptr_t>(view.data));
  return view.channel == bytes && (address | view.batch | view.token | view.head | channels * bytes) % 16 == 0;
}

bool has_aligned_bytes(const rules::View& view, int bytes) {
  const auto address = static_cast<i64>(reinterpret_cast<std::uintptr_t>(view.data));
  return view.channel == 1 && (address | view.batch | view.token | view.head) % bytes == 0;
}

bool has_aligned_second_pool(const rules::Problem& p, int bytes) {
  const auto address = [](const char* pool) { return reinterpret_cast<std::uintptr_t>(pool); };
  return !p.features.two_pools || (address(p.cache.second_k) | address(p.cache.second_v)) % bytes == 0;
}

bool has_aligned_keys_and_values(const rules::Problem& p) {
  if (rules::CacheFormat::of(p.features).has_blocks()) return true;  // as far as their readers need
  const rules::Element stored = p.features.stored_element();
  return has_aligned_rows(p.k, p.dim, stored) && has_aligned_rows(p.v, p.v_dim, stored) && has_aligned_second_pool(p);
}

bool has_aligned_output(const rules::Problem& p) {
  const rules::Features& f = p.features;
  if (f.output == rules::Element::kNone) return has_aligned_rows(p.out, p.v_dim, f.element);
  return p.v_dim % 8 == 0 && has_aligned_bytes(p.out, f.output == rules::Element::kNvfp4 ? 4 : 8);
}

}  // namespace foveal::cuda
