// The loader warps of a packed kernel, which copy row by row with cp.async: Q, and whatever keys TMA cannot read.
//
// The codes of a quantised cache land in the stage itself, and are upcast there.
#pragma once

#include "cuda/device/cache_format.cuh"
#include "cuda/device/fill_rows.cuh"
#include "cuda/device/key_terms.cuh"
#include "cuda/device/ptx/copy.cuh"
#include "cuda/device/ptx/tma.cuh"

namespace foveal::cuda {

// Up to 32 rows of a tile of panels, which one warp fills. A *unit* is 16 bytes of a row in global memory.
template <int kRows, int kPanelBytes, int kChannelBytes>
class WarpRows {
 public:
  static constexpr int kRowLanes = 4 * kChannelBytes, kAtOnce = 32 / kRowLanes, kPasses = kRows / kAtOnce;

  // The warp has the first `rows` of its kRows, a multiple of 8.
  FOVEAL_INLINE WarpRows(char* tile, int first_row, int rows) : tile_(tile + first_row * kPanelRowBytes), rows_(rows) {}

  FOVEAL_INLINE static int own_row(int pass) { return pass * kAtOnce + ptx::lane() / kRowLanes; }
  FOVEAL_INLINE static int own_channel() { return ptx::lane() % kRowLanes * (16 / kChannelBytes); }

  // Lane r gives the address of row r. A null row arrives as zeros, as do the channels past `channels`. The first
  // kWholePanels have no such channel.
  template <int kPanels, int kWholePanels = kPanels - 1>
  FOVEAL_INLINE void request(const char* row_of_lane, int channels, int first_panel = 0) const {
    for_each_pass([&](int pass) {
      const char* row = of_lane(row_of_lane, own_row(pass));
      const char* from = row + own_channel() * kChannelBytes;
      ptx::fence_operand(from);  // keeps the offsets of the panels as immediates
      FOVEAL_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        const bool exists =
            row != nullptr && (panel < kWholePanels || panel * kPanelChannels + own_channel() < channels);
        ptx::cp_async(ptx::shared_address(&chunk(pass, first_panel + panel, 0)),
                      from + panel * kPanelChannels * kChannelBytes, exists ? 16 : 0);
      }
    });
  }

  // Replaces each unit of codes by its 16 channels. `upcast_of(row, panel)(four)` gives two pairs.
  template <int kPanels, class UpcastOf>
  FOVEAL_INLINE void expand(int first_panel, UpcastOf upcast_of) const {
    for_each_pass([&](int pass) {
      uint4 codes[kPanels];
      FOVEAL_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) codes[panel] = chunk(pass, first_panel + panel, 0);
      FOVEAL_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        const auto eight = [upcast = upcast_of(own_row(pass), first_panel + panel)](u32 low, u32 high) {
          const uint2 a = upcast(low), b = upcast(high);
          return uint4{a.x, a.y, b.x, b.y};
        };
        chunk(pass, first_panel + panel, 0) = eight(codes[panel].x, codes[panel].y);
        chunk(pass, first_panel + panel, 1) = eight(codes[panel].z, codes[panel].w);
      }
    });
  }

  FOVEAL_INLINE static const char* of_lane(const char* pointer, int lane) {
    const u64 low = ptx::shfl(u32(u64(pointer)), lane), high = ptx::shfl(u32(u64(pointer) >> 32), lane);
    return reinterpret_cast<const char*>(high << 32 | low);
  }

 private:
  template <class Visit>
  FOVEAL_INLINE void for_each_pass(Visit visit) const {
    FOVEAL_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pass * kAtOnce < rows_) visit(pass);
    }
  }

  FOVEAL_INLINE uint4& chunk(int pass, int panel, int half) const {
    const int row = own_row(pass), index = (own_channel() / 8 + half) ^ row % 8;
    return *reinterpret_cast<uint4*>(tile_ + panel * kPanelBytes + row * kPanelRowBytes + 16 * index);
  }

  char* tile_;
  int rows_;
};

// `block_scales` are those of the first of the rows, if the cache has any.
template <class T, int kPanels, class Rows>
FOVEAL_INLINE void upcast_rows(const Rows& rows, int first_panel, const u32 (*block_scales)[4]) {
  if constexpr (rules::CacheFormat::of(T::kFeatures).has_blocks()) {
    using Format = typename Cache<T>::Format;
    rows.template expand<kPanels>(first_panel, [&](int row, u32 panel) {
      const auto* scales = reinterpret_cast<const typename Format::Scale*>(block_scales[row]);
      return [scale = Format::value_of(scales[panel * kPanelChannels / Format::kBlock])](u32 four) {
        return Cache<T>::upcast_scaled(four, scale);
      };
    });
  } else {
    rows.template expand<kPanels>(first_panel, [](int, int) {
      return [](u32 four) { return upcast_in_order<T::kFeatures.stored, T::kType>(four); };
    });
  }
}

template <class T>
class GatherLoader {
 public:
  // `warp` is one of T::kGatherWarps.
  FOVEAL_INLINE GatherLoader(const PersistentParams& params, int warp)
      : params_(params), p_(params.problem), warp_(warp) {}

  FOVEAL_INLINE void run() {
    WorkSlot<T> slots;
    for (int count = 0; count != WorkTile::kExit;) {
      const WorkSlot<T> slot = slots.next();
      ptx::mbarrier_wait(T::pipeline().posted[slot.index], slot.parity);
      WorkTile& work = T::pipeline().work[slot.index];
      count = ptx::warp_uniform(work.tiles.count);
      if (T::kGathers) tell_scheduler(slot.index, count <= kLastTiles);
      if (count <= 0) {
        ptx::mbarrier_arrive(T::pipeline().ready[slot.index]);
      } else if constexpr (T::kGathers) {
        load(work, slot.index, count);
      } else {
        request_queries(work);
        ptx::cp_async_commit();
        ptx::cp_async_wait<0>();
        publish(T::pipeline().ready[slot.index]);
      }
      ptx::mbarrier_arrive(T::pipeline().done[slot.index]);
    }
  }

 private:
  static constexpr rules::CacheFormat kFormat = rules::CacheFormat::of(T::kFeatures);
  static constexpr int kWarpKeys = round_up(ceil_div(T::kTileKeys, T::kGatherWarps), 8);
  // Tiles in flight while one is handed over. Consumers that upcast hold one more stage.
  static constexpr int kAhead = max(T::kStages - (T::kConsumersUpcast ? 3 : 2), 0);
  static constexpr int kPrefetchedKeys = 256;
  static constexpr int kGroups = T::kSharesTiles ? 1 : 2;  // of copies, for each tile

  template <int kChannelBytes>
  using KeyRows = WarpRows<kWarpKeys, T::kKeyPanelBytes, kChannelBytes>;
  using StoredRows = KeyRows<kFormat.quantized() ? 1 : 2>;

  // One lane's key of a tile.
  struct Found {
    int key;
    rules::Slot slot, v_slot;
    float term = 0;
  };

  FOVEAL_INLINE int first_key_of_warp() const { return warp_ * kWarpKeys; }
  FOVEAL_INLINE int keys_of_warp() const {
    constexpr bool kEven = kWarpKeys * T::kGatherWarps == T::kTileKeys;
    return kEven ? kWarpKeys : min(T::kTileKeys - first_key_of_warp(), kWarpKeys);
  }

  FOVEAL_INLINE void tell_scheduler(int slot, bool is_nearly_loaded) const {
    ptx::mbarrier_arrive_elected(T::pipeline().nearly_loaded[slot], is_nearly_loaded && warp_ == 0);
  }

  FOVEAL_INLINE static void publish(ptx::Mbarrier& barrier) {
    ptx::fence_proxy_async();
    ptx::mbarrier_arrive(barrier);
  }

  FOVEAL_INLINE void request_queries(const WorkTile& work) {
    const QuerySlot<T> q = q_slots_.next();
    ptx::mbarrier_wait(T::pipeline().q_empty[q.index], q.parity ^ 1);
    const auto map = params_.packed.map({work.sequence.q_start, work.head}, work.first_row);
    FOVEAL_NO_UNROLL
    for (int first = 32 * warp_; first < T::kTileRows; first += 32 * T::kGatherWarps) {
      const int group = first / kWarpgroupRows;
      if (!ptx::vote_any(work.has_rows_for(group))) continue;
      const Query query = map.at(first + ptx::lane());
      const bool exists = work.first_row + first + ptx::lane() < work.row_end;
      WarpRows<32, T::kQueryPanelBytes, 2>(T::shared().q[q.index][group], first % kWarpgroupRows, 32)
          .template request<T::kVariant.k_panels()>(
              exists ? p_.q.row(work.sequence.index, query.token, query.head) : nullptr, p_.dim);
    }
  }

  // Tile j + kAhead is requested before tile j is handed over.
  FOVEAL_INLINE void load(WorkTile& work, int slot, int count) {
    const int kv_head = quotient(work.head, p_.group);
    const rules::KeyList list(T::kFeatures, p_, work.sequence, work.head,
                              params_.packed.by_heads.divide(max(work.first_row, 0)));
    int fault = list.has_bad_count() ? rules::kBadLength : 0;
    prefetch_entry<T>(list, work.tiles.first_key + ptx::lane() * (kPrefetchedKeys / 32));
    Found found = find(work, list, T::kBackwards ? count - 1 : 0, fault);
    request_queries(work);
    if (rules::has_bad_scale(T::kFeatures, p_, work.sequence.index, work.head, kv_head)) fault |= rules::kBadScale;
    if (T::kVariant.folds_scales() && ptx::lane() == 0 && warp_ == 0) {
      work.k_scale = Cache<T>::scale(p_, kv_head, rules::Kv::kKey);
      work.v_scale = Cache<T>::scale(p_, kv_head, rules::Kv::kValue);
    }

    Stage<T> requested = stages_;
    FOVEAL_NO_UNROLL
    for (int tile = 0; tile < count + kAhead; ++tile) {
      const Stage<T> next = requested.next(), oldest = tile >= kAhead ? stages_.next() : stages_;
      const auto hand_over_keys = [&] {
        ptx::cp_async_wait<kAhead == 0 ? kGroups - 1 : kGroups * kAhead>();
        if (tile < kAhead) return;
        if (tile == kAhead) publish(T::pipeline().ready[slot]);
        upcast<T::kVariant.k_panels()>(T::shared().k[oldest.index]);
        publish(T::keys_loaded(oldest));
      };
      if (tile < count) {
        if (!exists(found)) found.key = rules::KeyList::kNoKey, fault |= rules::kBadPage;
        if (fault != 0) work.faulty[0] = true, report(p_, fault);
        fault = 0;
        ptx::mbarrier_wait(T::pipeline().k[next.index].empty, next.parity ^ 1);
        if (T::kFeatures.listed()) store_term(found, next);
        request_keys(found, kv_head, next);
        tell_scheduler(slot, count - 1 - tile == kLastTiles);
      }
      ptx::cp_async_commit();
      if (kAhead > 0) hand_over_keys();

      if (tile < count && !T::kSharesTiles) {
        ptx::mbarrier_wait(T::pipeline().v[next.index].empty, next.parity ^ 1);
        rows_of<StoredRows>(T::values(next))
            .template request<T::kVariant.v_panels(), T::kWide ? 0 : T::kVariant.v_panels() - 1>(
                row_of(found, kv_head, rules::Kv::kValue), p_.v_dim);
      }
      if (!T::kSharesTiles) ptx::cp_async_commit();
      if (tile + 1 < count) found = find(work, list, T::kBackwards ? count - 2 - tile : tile + 1, fault);
      if (kAhead == 0) hand_over_keys();

      if (tile >= kAhead && !T::kSharesTiles) {
        ptx::cp_async_wait<kGroups * kAhead>();
        upcast<T::kVariant.v_panels()>(T::values(oldest));
        publish(T::pipeline().v[oldest.index].full);
      }
    }
  }

  // Nothing here uses the page id, so nothing waits for it.
  FOVEAL_INLINE Found find(const WorkTile& work, const rules::KeyList& list, int tile, int& fault) const {
    const int place = work.tiles.first_key + tile * T::kTileKeys + first_key_of_warp() + ptx::lane();
    if (ptx::lane() >= keys_of_warp() || !work.tiles.band.keys.contains(place)) return {rules::KeyList::kNoKey, {}, {}};
    prefetch_entry<T>(list, place + kPrefetchedKeys);
    const int key = T::kFeatures.listed() ? list.key_at(place, fault) : place;
    if (key == rules::KeyList::kNoKey) return {key, {}, {}};
    const float term = term_of_key<T>(params_, work, key);
    if (term == -kInfinity) return {rules::KeyList::kNoKey, {}, {}};
    if (rules::is_pooled(T::kFeatures, key))
      return {key, {work.sequence.index, key - rules::kFirstPooledKey}, {}, term};
    const auto slot_of = [&](rules::Kv kv) { return rules::slot_of(T::kFeatures, p_, work.sequence, key, kv); };
    const rules::Slot slot = slot_of(rules::Kv::kKey);
    return {key, slot, T::kFeatures.two_tables ? slot_of(rules::Kv::kValue) : slot, term};
  }

  FOVEAL_INLINE bool exists(const Found& found) const {
    return found.key == rules::KeyList::kNoKey || rules::is_pooled(T::kFeatures, found.key) ||
           (rules::exists(T::kFeatures, p_, found.slot) && rules::exists(T::kFeatures, p_, found.v_slot));
  }

  FOVEAL_INLINE const char* row_of(const Found& found, int kv_head, rules::Kv kv) const {
    if (found.key == rules::KeyList::kNoKey) return nullptr;
    const bool is_key = kv == rules::Kv::kKey;
    if (rules::is_pooled(T::kFeatures, found.key)) {
      return (is_key ? p_.sol.keys : p_.sol.values).row(found.slot.page, found.slot.token, kv_head);
    }
    return rules::stored_row(T::kFeatures, p_, is_key ? found.slot : found.v_slot, kv_head, kv);
  }

  FOVEAL_INLINE void store_term(const Found& found, Stage<T> stage) const {
    if (ptx::lane() < keys_of_warp())
      T::terms(stage)[first_key_of_warp() + ptx::lane()] =
          found.key == rules::KeyList::kNoKey ? -kInfinity : found.term;
  }

  template <class Rows>
  FOVEAL_INLINE Rows rows_of(char* tile) const {
    return Rows(tile, first_key_of_warp(), keys_of_warp());
  }

  FOVEAL_INLINE void request_keys(const Found& found, int kv_head, Stage<T> stage) {
    char* tile = T::shared().k[stage.index];
    const char* row = row_of(found, kv_head, rules::Kv::kKey);
    if constexpr (kFormat.has_blocks()) {
      using Format = typename Cache<T>::Format;
      constexpr int kPanels = Format::kCodedChannels / kPanelChannels;
      rows_of<KeyRows<1>>(tile).template request<kPanels>(row, Format::kCodedChannels);
      rows_of<KeyRows<2>>(tile).template request<1>(row ? row + Format::kTailOffset : row, kPanelChannels, kPanels);
      if (ptx::lane() >= keys_of_warp()) return;
      const char* scales = rules::BlockRow::of(p_, found.slot, kv_head, rules::Kv::kKey).scales;
      const u32 to = ptx::shared_address(T::shared().block_scales[stage.index][first_key_of_warp() + ptx::lane()]);
      FOVEAL_UNROLL
      for (int byte = 0; byte < Cache<T>::kScaleBytes; byte += 4)
        ptx::cp_async_word(to + byte, scales + byte, row != nullptr);
    } else {
      rows_of<StoredRows>(tile).template request<T::kVariant.k_panels()>(row, p_.dim);
    }
  }

  template <int kPanels>
  FOVEAL_INLINE void upcast(char* tile) const {
    if constexpr (kFormat.quantized() && !T::kConsumersUpcast)
      upcast_rows<T, kPanels>(rows_of<StoredRows>(tile), 0, nullptr);
  }

  const PersistentParams& params_;
  const rules::Problem& p_;
  int warp_;
  QuerySlot<T> q_slots_;
  Stage<T> stages_;
};

}  // namespace foveal::cuda
