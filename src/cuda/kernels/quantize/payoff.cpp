#include "cuda/kernels/quantize/payoff.h"

#include "cuda/device/mask_summary.h"

namespace foveal::cuda {
namespace {

// Fitted to an H100 from 1k to 32k tokens, with head size 128. Times are in microseconds.
constexpr double kOperationsPerTime = 790e6, kBytesPerTime = 3e6, kLaunches = 4;
constexpr double kSavedShare = 0.18;   // of the 16-bit kernel's time
constexpr double kOverheadKeys = 400;  // of each query, whose saving pays for a longer prologue and epilogue

// Of a mean sequence. Where its lengths are on the device, these are no more than it has, unless it is padded.
struct Lengths {
  double queries, keys;

  static Lengths of(const rules::Problem& p) {
    const double queries = min<double>(p.max_q_len, p.q_offsets ? double(p.q_rows) / p.batch : p.q_rows);
    const double keys = p.kv_offsets ? double(p.kv_rows) / p.batch : p.cache_lengths ? queries : p.kv_rows;
    return {queries, min<double>(keys, p.max_kv_len)};
  }

  double seen_by_a_query(const rules::Problem& p) const {
    if (p.features.listed()) {  // counts are on the device, and Sol keeps about a sixth
      const bool is_cut = p.list.counts.data || p.features.list == rules::ListOf::kSol;
      return min<double>(double(p.list.width) * p.list.keys, is_cut ? keys / 6 : keys);
    }
    const double triangle = min(queries, keys), causal = (p.top_left ? triangle : keys) - triangle / 2;
    const int window = p.features.left_bound ? min(p.reach_left, rules::most_earlier_keys(p)) : kMaxTokens;
    return min<double>(p.features.right_bound ? causal : keys, window);
  }
};

}  // namespace

const char* why_8_bits_cost(const rules::Problem& p, const Target& target) {
  const rules::Features& f = p.features;
  if (!target.wgmma || f.element == rules::Element::kFloat32) return nullptr;
  if (p.dim < 128 || p.v_dim != 128) return "16 bits are as fast, unless V has 128 channels and K at least as many";
  if (has_masks(f) || f.biased() || f.softcap) return "16 bits are as fast with a mask, a bias or a softcap";
  if (f.invariant) return "they pay only on long sequences, and with batch_invariant no length may decide";

  const Lengths mean = Lengths::of(p);
  const double queries = p.batch * mean.queries * p.heads, keys = p.batch * mean.keys * p.kv_heads;
  const double operations = 2.0 * (p.dim + p.v_dim) * queries * (mean.seen_by_a_query(p) - kOverheadKeys);
  // Q is read once, K and V twice, and each is written in half the bytes.
  const double bytes = 3 * queries * p.dim + 5 * keys * (p.dim + p.v_dim);
  const bool pays = kSavedShare * operations / kOperationsPerTime > kLaunches + bytes / kBytesPerTime;
  return pays ? nullptr : "on sequences this short, quantising takes longer than it saves";
}

}  // namespace foveal::cuda
