// The cache of a random call, and the tokens that it holds already.
#include "random_call.h"

namespace foveal::test {

void RandomCall::choose_cache() {
  const bool appends = !data_.one_in(4);
  latent_ = v_dim_ <= dim_ && sometimes();
  const Int most_new = own_keys_ ? 1 + data_.below(70) : max_q_;
  const std::vector<int> added = appends ? choose_k_and_v(most_new) : std::vector<int>(batch_);
  std::vector<int> stored = random_lengths(max_kv_);
  std::vector<int> padding = data_.one_in(3) ? random_lengths(max_kv_ / 2) : std::vector<int>(batch_);
  max_kv_ += most_new;

  const Int beams = !sometimes() ? 1 : batch_ == 4 ? 2 : batch_;
  std::vector<History> histories;
  for (Int b = 0; b < batch_; ++b) {
    stored[b] = stored[b / beams * beams];
    padding[b] = padding[b / beams * beams];
    const Mask& mask = options_.mask;
    const Int end = stored[b] + added[b], diagonal = mask.causal == Causal::kTopLeft ? 0 : end - queries_.lengths[b];
    const Int sink_end = padding[b] + mask.sink_tokens;
    const Int edge = mask.window.left ? diagonal - (*mask.window.left - mask.sink_tokens) : 0;
    histories.push_back({padding[b], sink_end, std::max(sink_end, edge), stored[b], end});
  }
  cache_.lengths_include_new = data_.one_in(4);
  for (Int b = 0; b < batch_ && cache_.lengths_include_new; ++b) stored[b] += added[b];
  cache_.lengths = data_.indices(stored);
  cache_.left_padding = data_.indices(padding);
  cache_.position_shift = sometimes();

  const Int slots = data_.one_in(3) ? choose_ring(histories) : max_kv_;
  choose_pages(slots);
  if (beams > 1) {
    cache_.beams.indirection = data_.blank(DType::kInt32, {batch_ / beams, beams, slots}, scattered_);
    if (data_.one_in(2)) cache_.beams.prompt_lengths = data_.indices(random_lengths(max_kv_ / 2));
  }
  for (Int b = 0; b < batch_; ++b) store_history(b, histories[b], beams);
}

// It holds little more than the stored tokens that are seen, so new ones overwrite those. Returns its end.
Int RandomCall::choose_ring(const std::vector<History>& histories) {
  Int size = 1;
  for (const History& history : histories) size = std::max(size, history.stored - history.first_seen);
  cache_.ring = Ring{.size = size + data_.pick({0, 1, 9}), .start = options_.mask.sink_tokens + data_.below(3)};
  return *cache_.ring->start + *cache_.ring->size;
}

void RandomCall::choose_pages(Int slots) {
  const bool paged = data_.one_in(2);
  const Int page_size = paged ? data_.pick({1, 3, 16, tiny_ ? 32 : 200}) : slots, width = blocks(slots, page_size);
  const auto pool = [&](Int channels) {
    return data_.blank(codes_.value_or(dtype_), {batch_ * width, page_size, kv_heads_, channels});
  };
  cache_.k = pool(dim_);
  cache_.v = pool(v_dim_);
  if (codes_) {
    cache_.k_scale = data_.uniform({or_broadcast(kv_heads_)}, 0.8 / kCodeSpread, 1.2 / kCodeSpread);
    if (!latent_) cache_.v_scale = data_.uniform({or_broadcast(kv_heads_)}, 0.8 / kCodeSpread, 1.2 / kCodeSpread);
  }
  if (!paged) return;
  cache_.page_table = data_.blank(DType::kInt32, {batch_, width}, scattered_);
  if (!latent_ && sometimes()) cache_.v_page_table = data_.blank(DType::kInt32, {batch_, width}, scattered_);
  if (sometimes()) {
    cache_.second_k = pool(dim_);
    cache_.second_v = pool(v_dim_);
  }
  for (std::vector<int>& ids : page_ids_) {
    ids = data_.permutation(int(batch_ * width));
    for (int& id : ids) id |= cache_.second_k && data_.one_in(2) ? std::numeric_limits<int>::min() : 0;
  }
}

void RandomCall::store_history(Int b, const History& history, Int beams) {
  const Beams& rules = cache_.beams;
  const Int prompt_end = history.padding + (rules.prompt_lengths ? Int(values_of(rules.prompt_lengths)[b]) : 0);
  for (Int index = 0; index < history.end; ++index) {
    Int slot = index;
    if (cache_.ring) {
      const Int past_sinks = index - history.sink_end;
      slot = past_sinks < 0 ? index - history.padding : *cache_.ring->start + past_sinks % *cache_.ring->size;
    }
    if (index >= history.stored) {
      if (slot >= 0) use_slot(b, slot, false);
    } else if (index >= history.first_seen || (history.padding <= index && index < history.sink_end)) {
      const Int beam = index < prompt_end ? 0 : data_.below(beams);
      if (beams > 1 && index >= prompt_end) {
        reference::store(rules.indirection, {0, b / beams, b % beams, slot}, double(beam));
      }
      use_slot(b / beams * beams + beam, slot, true);
    }
  }
}

// Gives the slot its pages, and perhaps a token.
void RandomCall::use_slot(Int b, Int slot, bool filled) {
  const Int page_size = cache_.k.shape[1];
  for (const bool is_value : {false, true}) {
    const bool own_table = is_value && cache_.v_page_table;
    const Tensor& table = own_table ? cache_.v_page_table : cache_.page_table;
    const int id = table ? page_ids_[own_table ? 1 : 0][b * table.shape[1] + slot / page_size] : int(b);
    if (table) reference::store(table, {0, 0, b, slot / page_size}, id);
    const Tensor& pool = id < 0 ? (is_value ? cache_.second_v : cache_.second_k) : (is_value ? cache_.v : cache_.k);
    for (Int head = 0; filled && head < kv_heads_; ++head) {
      for (Int c = 0; c < pool.shape[3]; ++c) {
        reference::store(pool, {id & std::numeric_limits<int>::max(), slot % page_size, head, c},
                         data_.normal() * (codes_ ? kCodeSpread : 1));
      }
    }
  }
}

}  // namespace foveal::test
