#include "reference/sol.h"

#include <algorithm>
#include <numbers>

namespace foveal::reference {
namespace {

Vector mean_of(const std::vector<Vector>& rows) {
  Vector mean(rows.empty() ? 0 : rows[0].size());
  for (const Vector& row : rows) {
    for (std::size_t c = 0; c < row.size(); ++c) mean[c] += row[c] / double(rows.size());
  }
  return mean;
}

}  // namespace

SolBlocks::SolBlocks(const Sol& sol, const Sequence& sequence, Int index, Int kv_head)
    : sol_(sol), sequence_(sequence), index_(index) {
  std::vector<Vector> means;
  for (Int first = 0; first < sequence.kv_len(); first += kTokens) {
    std::vector<Vector> keys, values;
    for (Int j = first; j < std::min(first + kTokens, sequence.kv_len()); ++j) {
      if (sequence.bias(0, 0, j) == kHidden) continue;
      keys.push_back(sequence.key(kv_head, j));
      values.push_back(sequence.value(kv_head, j));
    }
    blocks_.push_back({mean_of(keys), mean_of(values), std::ssize(keys)});
    if (!keys.empty()) means.push_back(blocks_.back().key);
  }
  mean_ = mean_of(means);
  for (Vector& row : means) {
    for (std::size_t c = 0; c < row.size(); ++c) row[c] = (row[c] - mean_[c]) * (row[c] - mean_[c]);
  }
  variance_ = mean_of(means);
}

std::vector<bool> SolBlocks::route(Int head, Int i) const {
  const Int own = i / kTokens;
  std::vector<Vector> queries;
  for (Int row = own * kTokens; row < std::min((own + 1) * kTokens, sequence_.q_len()); ++row) {
    queries.push_back(sequence_.query(head, row));
  }
  const Vector c = scaled(mean_of(queries), sequence_.scale() * std::numbers::log2e);
  double spread = 1e-6;
  for (std::size_t d = 0; d < variance_.size(); ++d) spread += c[d] * c[d] * variance_[d];

  std::vector<bool> exact;
  for (const Block& block : blocks_) {
    double score = 0;
    for (std::size_t d = 0; d < block.key.size(); ++d) score += c[d] * (block.key[d] - mean_[d]);
    const Int number = std::ssize(exact);
    exact.push_back(!(score <= sol_.tau.value_or(1) * std::sqrt(spread)) || std::abs(number - own) <= 1 ||
                    is_kept(number) || is_kept(own));
  }
  return exact;
}

bool SolBlocks::is_kept(Int block) const {
  for (Int range = 0; sol_.keep && range < sol_.keep.shape[sol_.keep.rank - 2]; ++range) {
    const auto bound = [&](Int side) {
      const Int given = Int(load(sol_.keep, {0, index_, range, side}));
      return given < 0 ? sequence_.kv_len() + given : given;
    };
    if (bound(0) < bound(1) && bound(0) < (block + 1) * kTokens && bound(1) > block * kTokens) return true;
  }
  return false;
}

}  // namespace foveal::reference
