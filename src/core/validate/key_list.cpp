// The shapes of a key list, and the options that it excludes. values.cpp checks its entries.
#include <array>
#include <utility>

#include "core/errors.h"
#include "core/validate/validator.h"

namespace foveal::core {

void Validator::check_key_list() const {
  const KeyList& list = options_.mask.key_list;
  check_companion("key_list.counts", list.counts, "key_list.indices", list.indices);
  if (list.slots && !list.indices) refuse("key_list.slots is set without key_list.indices; pass both");
  if (!list.indices) return;
  check_range("key_list.rows", list.rows, 1, kMaxCount);
  check_range("key_list.keys", list.keys, 1, kMaxCount);

  const Axis list_axis{"H or Hkv", list_heads(list) == sizes_.kv_heads ? sizes_.kv_heads : sizes_.heads};
  const std::array shape{batch(), list_axis, mask_rows("ceil(Sq / rows)", list.rows), Axis{"n"}};
  checks_.check_broadcast("key_list.indices", list.indices, kIndexTypes, shape);
  check_count("key_list.indices", size_of(list.indices, -1), "entries in a list", 0, kMaxCount / list.keys);
  if (list.counts) checks_.check_broadcast("key_list.counts", list.counts, kIndexTypes, std::span(shape).first(3));
  if (kQuantizedInputs.contains(tensors_.q.dtype)) {
    refuse("key_list is given with an E4M3 q; pass q, k and v in 16 bits, or keep k and v in an 8-bit cache");
  }
  if (list.slots) check_listed_slots();
}

// A slot does not say which key of a sequence it holds.
void Validator::check_listed_slots() const {
  if (cache_ == nullptr) refuse("key_list.slots is set, but there is no cache; call cached_attention, or list keys");
  const Mask& mask = options_.mask;
  const Causal causal = mask.causal.value_or(Causal::kBottomRight);
  if (causal == Causal::kTopLeft || (causal == Causal::kBottomRight && query_limit(call_, sizes_).tokens > 1)) {
    refuse("key_list.slots is set in a causal call, but a slot has no position; turn causal off, and list only the ",
           "slots that each query sees");
  }
  const std::pair<const char*, bool> by_position[] = {{"mask", bool(mask.dense)},
                                                      {"cache.left_padding", bool(cache_->left_padding)},
                                                      {"cache.v_page_table", bool(cache_->v_page_table)},
                                                      {"cache.second_k", bool(cache_->second_k)},
                                                      {"cache.ring", cache_->ring.has_value()},
                                                      {"cache.position_shift", cache_->position_shift},
                                                      {"cache.beams", bool(cache_->beams.indirection)}};
  const char* other = option_by_position();
  for (const auto& [name, is_given] : by_position) other = is_given ? name : other;
  if (other != nullptr)
    refuse("key_list.slots is set beside ", other, ", which needs each key's position; list keys instead");
}

}  // namespace foveal::core
