#include "core/shared_runs.h"

#include <cstdint>
#include <utility>

#include "rules/cache_format.h"

namespace foveal::core {
namespace {

using rules::Element;
using rules::Problem;

i64 most_sharing_rows(const Problem& p) {
  const i64 each = i64{p.batch} * rules::most_sharing_tokens(p);
  return p.q_offsets ? min<i64>(each, p.q_rows) : each;
}

}  // namespace

const char* sharing_unsupported(const Problem& p) {
  const rules::Features& f = p.features;
  if (f.invariant) return "batch_invariant is set";
  if (p.batch < 2 || most_sharing_rows(p) == 0 || p.group >= 64) return "a sequence's own queries fill a tile";
  if (p.batch > rules::PrefixSearch::kSequences) return "there are more than 1,024 sequences";
  if (f.left_bound || f.prefix || p.top_left || f.mask != Element::kNone || f.patterned() || f.listed() || f.biased()) {
    return "a window, a mask or a bias tells the members of a run apart";
  }
  if (f.transforms()) return "the call transforms its queries or keys";
  if (p.left_padding || f.cyclic || f.beams || f.two_tables || f.own_new_len ||
      rules::CacheFormat::of(f).has_blocks()) {
    return "the cache has left padding, a ring, beams, two tables or block scales, or new keys that are not the "
           "queries'";
  }
  const bool is_plain = f.output == Element::kNone && f.gate == Element::kNone && f.products == Element::kNone;
  return is_plain ? nullptr : "the call has a gate, or rounds to 8 bits or fewer";
}

DividedCall DividedCall::of(const Problem& p, char* memory, int part_tokens) {
  DividedCall call{.shared = p, .own = p, .work = {}, .bytes = 0};
  const auto take = [&, start = memory ? reinterpret_cast<std::uintptr_t>(memory) : 16](i64 bytes) {
    const std::uintptr_t address = start + std::exchange(call.bytes, call.bytes + round_up<i64>(bytes, 16));
    return reinterpret_cast<char*>(address);  // NOLINT(performance-no-int-to-ptr): a plan needs only not to see null
  };
  const auto integers = [&](int count) { return reinterpret_cast<int*>(take(i64{4} * count)); };
  const auto rows = static_cast<int>(rules::kPrefixLevels * most_sharing_rows(p));
  const auto packed = [&](int channels, i64 bytes) -> rules::View {
    const i64 head = channels > 1 ? round_up<i64>(channels * bytes, 16) : bytes;
    return {take(rows * head * p.heads), 0, head * p.heads, head, bytes};
  };
  const int bytes = rules::bytes_of(p.features.element);
  const int parts = rows / part_tokens + p.batch;
  const rules::RunWorkspace& work = call.work = {.part_tokens = part_tokens,
                                                 .parts = parts,
                                                 .own_keys = integers(p.batch),
                                                 .offsets = integers(parts + 1),
                                                 .begins = integers(parts),
                                                 .ends = integers(parts),
                                                 .owners = integers(parts),
                                                 .rows = integers(p.batch * rules::kPrefixLevels),
                                                 .q = packed(p.dim, bytes),
                                                 .out = packed(p.v_dim, bytes),
                                                 .lse = packed(1, 4)};

  Problem& shared = call.shared;
  shared.q = work.q, shared.out = work.out, shared.lse = work.lse;
  shared.batch = parts, shared.q_rows = rows, shared.max_q_len = min(rows / rules::kPrefixLevels, part_tokens);
  shared.features.borrows_pages = part_tokens < kMaxTokens, shared.table_rows = {work.owners, 1};
  shared.q_offsets = {work.offsets, 1}, shared.left_padding = {work.begins, 1}, shared.cache_lengths = {work.ends, 1};
  shared.q_lengths = {};
  shared.new_k = shared.new_v = shared.sinks = shared.prefixes = {};
  shared.lengths_include_new = true;
  shared.features.right_bound = false, shared.reach_right = kMaxTokens;

  Problem& own = call.own;
  own.left_padding = {work.own_keys, 1};
  own.prefixes = {};
  if (!own.lse.data) {
    const i64 token = i64{4} * p.heads, sequence = token * p.q_rows;
    own.lse = {take(sequence * (p.q_offsets ? 1 : p.batch)), p.q_offsets ? 0 : sequence, token, 4, 0};
  }
  return call;
}

}  // namespace foveal::core
