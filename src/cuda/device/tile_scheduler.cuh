// Which work tiles a persistent CTA takes. A whole warp runs a scheduler; `next` returns false once there are no more.
#pragma once

#include "cuda/device/pipeline.cuh"
#include "cuda/device/step_plan.cuh"

namespace foveal::cuda {

template <class T>
FOVEAL_INLINE WorkTile whole_q_tile(const PersistentParams& params, const rules::Sequence& s, int head, int q_tile) {
  const int first_row = T::kVariant.first_row(s.q_len, q_tile);
  return {.tiles = T::kVariant.key_tiles(params.problem, s, T::kVariant.tokens_from(first_row, s.q_len),
                                         T::kBoxed ? params.box_keys : T::kTileKeys),
          .sequence = s,
          .head = head,
          .first_row = first_row};
}

// Follows the host's Schedule. A CTA walks its steps backwards, so an item's last split is usually the last to finish.
template <class T>
class StreamKScheduler {
 public:
  FOVEAL_INLINE explicit StreamKScheduler(const PersistentParams& params)
      : params_(params), schedule_(params.schedule) {
    const int split_steps = schedule_.split_jobs * schedule_.job_steps, run_start = ptx::cta() * schedule_.run_steps;
    end_ = run_start < split_steps ? min(run_start + schedule_.run_steps, split_steps)
                                   : end_of_job(schedule_.split_jobs + ptx::cta());
  }

  FOVEAL_INLINE bool next(WorkTile& work) {
    while (end_ != kFinished) {
      const int end = end_, job = quotient(end - 1, schedule_.job_steps), job_start = job * schedule_.job_steps;
      const bool split = job < schedule_.split_jobs;
      const int run_start = split ? ptx::cta() * schedule_.run_steps : job_start;

      // A job's items lie at its end, and the steps before them are idle.
      int item = schedule_.jobs < schedule_.items ? schedule_.items - 1 - job : job,
          item_end = job_start + schedule_.job_steps;
      if (item != job && end <= item_end - steps_of(item)) {
        item_end -= steps_of(item);
        item = job;
      }
      const int item_start = item_end - steps_of(item), begin = max(item_start, run_start);

      end_ = item == job ? max(job_start, run_start) : begin;
      if (end_ == run_start) end_ = end_of_job(split ? schedule_.split_jobs + ptx::cta() : job_after(job));
      if (begin >= end) continue;

      WorkTile part = work_of(item);
      part.tiles.first_key += (begin - item_start) * T::kTileKeys;
      part.tiles.count = end - begin;
      part.first_cta = split ? quotient(item_start, schedule_.run_steps) : 0;
      part.last_cta = split ? quotient(item_end - 1, schedule_.run_steps) : 0;
      work = part;
      return true;
    }
    return false;
  }

 private:
  static constexpr int kFinished = -1;

  FOVEAL_INLINE int end_of_job(int job) const {
    return job < schedule_.jobs ? (job + 1) * schedule_.job_steps : kFinished;
  }

  FOVEAL_INLINE int job_after(int job) const {
    const int next_wave = schedule_.split_jobs + (quotient(job - schedule_.split_jobs, ptx::ctas()) + 1) * ptx::ctas();
    return next_wave + (next_wave - 1 - job);
  }

  FOVEAL_INLINE WorkTile work_of(int item) const {
    const rules::Problem& p = params_.problem;
    const int tile = quotient(item, schedule_.section_heads), section = quotient(tile, schedule_.q_tiles);
    const int head = item - (tile - section) * schedule_.section_heads, sequence = quotient(head, p.heads);
    const int q_tile = (section + 1) * schedule_.q_tiles - 1 - tile;
    return whole_q_tile<T>(params_, rules::sequence_of(T::kFeatures, p, sequence), head - sequence * p.heads, q_tile);
  }
  FOVEAL_INLINE int steps_of(int item) const { return work_of(item).tiles.count; }

  const PersistentParams& params_;
  const Schedule& schedule_;
  int end_;  // the end of the next work tile, in steps since the start of job 0
};

// Takes items from an atomic counter, the longest first among as many heads as L2 can hold.
template <class T>
class DynamicScheduler {
 public:
  FOVEAL_INLINE explicit DynamicScheduler(const PersistentParams& params) : params_(params) {}

  FOVEAL_INLINE bool next(WorkTile& work) {
    if (fetches_ == kFinished) return false;
    // With split-KV, neighbouring CTAs share their first item.
    const int splits = T::kSplits ? params_.schedule.item_ctas : 1, fetched = next_ticket();
    const int ticket =
        fetches_ == 1 ? quotient(fetched, splits) : fetched - ptx::ctas() + quotient(ptx::ctas(), splits);
    const bool found = T::kFeatures.ragged ? find_among_ragged(ticket, work) : find_among_equals(ticket, work);
    if (found && (splits == 1 || fetches_ > 1 || keep_own_split(work, ticket * splits, splits))) return true;
    finish();
    return false;
  }

 private:
  static constexpr int kFinished = -1;

  struct Place {
    int head, q_tile;
  };

  FOVEAL_INLINE u32* tickets() const { return &params_.counters->tickets; }
  FOVEAL_INLINE u32* departures() const { return &params_.counters->departures; }

  // The first one or two items are assigned statically, in snake order, so that a long item pairs with a short one.
  // Later items come from the counter.
  FOVEAL_INLINE int next_ticket() {
    constexpr int kStatic = T::kFetchesLate ? 1 : 2;
    if (++fetches_ <= kStatic) return fetches_ == 1 ? ptx::cta() : 2 * ptx::ctas() - 1 - ptx::cta();
    const u32 ticket = ptx::lane() == 0 ? ptx::atom_add(tickets(), 1) : 0;
    return kStatic * ptx::ctas() + ptx::warp_uniform(static_cast<int>(ticket));
  }

  // Narrows an item to this CTA's split. Returns false if the item is too short to have a split for this CTA.
  FOVEAL_INLINE static bool keep_own_split(WorkTile& work, int first_cta, int splits) {
    ptx::syncwarp();
    const int tiles = work.tiles.count, first_key = work.tiles.first_key, part = ptx::cta() - first_cta;
    ptx::syncwarp();
    const int parts = clamp(tiles / ceil_div(Schedule::kSplitKeys, T::kTileKeys), 1, splits);
    const int begin = quotient(tiles * part, parts);
    work.tiles.first_key = first_key + begin * T::kTileKeys;
    work.tiles.count = quotient(tiles * (part + 1), parts) - begin;
    work.first_cta = first_cta;
    work.last_cta = first_cta + parts - 1;
    return part < parts;
  }

  // The last CTA to finish resets the counter.
  FOVEAL_INLINE void finish() {
    fetches_ = kFinished;
    const u32 last = ptx::ctas() - 1;
    if (ptx::lane() == 0 && ptx::atom_inc_acq_rel(departures(), last) == last) *tickets() = 0;
  }

  // The item that `after` others follow. Counting from the end puts the one narrow section first, where its long items
  // do no harm.
  FOVEAL_INLINE Place place(int after, int heads, int q_tiles, int keys) const {
    const int fitting = clamp(quotient(params_.cached_keys, max(keys, 1)), 1, heads);
    const int section_heads = min(fitting * params_.problem.group, heads);
    const int first_head = quotient(after, section_heads * q_tiles) * section_heads;
    const int rest = after - first_head * q_tiles, width = min(section_heads, heads - first_head);
    const int q_tile = quotient(rest, width);
    return {first_head + rest - q_tile * width, q_tile};
  }

  // The sequences of a head are neighbours, since they often share the head's bias.
  FOVEAL_INLINE bool find_among_equals(int ticket, WorkTile& work) const {
    const rules::Problem& p = params_.problem;
    if (ticket >= params_.schedule.items) return false;
    const Place at =
        place(params_.schedule.items - 1 - ticket, p.batch * p.heads, params_.schedule.q_tiles, p.max_kv_len);
    const int pair = quotient(at.head, p.group), kv_head = quotient(pair, p.batch);
    const rules::Sequence s = rules::sequence_of(T::kFeatures, p, pair - kv_head * p.batch);
    work = whole_q_tile<T>(params_, s, kv_head * p.group + at.head - pair * p.group, at.q_tile);
    return true;
  }

  // Counts the tiles of 32 sequences at a time. Tickets only grow, so the count goes on from where it stopped.
  FOVEAL_INLINE bool find_among_ragged(int ticket, WorkTile& work) {
    const rules::Problem& p = params_.problem;
    const int tile = quotient(ticket, p.heads);
    for (; first_sequence_ < p.batch; first_sequence_ += 32) {
      const int index = first_sequence_ + ptx::lane();
      const int q_len = rules::sequence_of(T::kFeatures, p, min(index, p.batch - 1)).q_len;
      const int own_tiles = index < p.batch && params_.q_lens.contains(q_len) ? ceil_div(q_len, T::kTileRows) : 0;
      const int end = tiles_before_ + sum_up_to_lane(own_tiles);
      if (const u32 beyond = ptx::vote_ballot(end > tile)) {
        const int lane = ptx::lowest_bit(beyond);
        const rules::Sequence s = rules::sequence_of(T::kFeatures, p, first_sequence_ + lane);
        const int after = ptx::shfl(end, lane) * p.heads - 1 - ticket;
        const Place at = place(after, p.heads, ceil_div(s.q_len, T::kTileRows), s.keys.size());
        work = whole_q_tile<T>(params_, s, at.head, at.q_tile);
        return true;
      }
      tiles_before_ = ptx::shfl(end, 31);
    }
    return false;
  }

  const PersistentParams& params_;
  int fetches_ = 0;
  int first_sequence_ = 0, tiles_before_ = 0;
};

}  // namespace foveal::cuda
