// The contract as plain float64 loops. It uses nothing from src/rules, so that it can catch their faults.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <unordered_map>
#include <vector>

#include "reference/results.h"
#include "reference/sol.h"

namespace foveal::reference {
namespace {

template <class Visit>
void for_each_head(const Tensor& out, const Visit& visit) {
  for (Int batch = 0; batch < batch_of(out); ++batch) {
    for (Int row = 0; row < tokens_of(out); ++row) {
      for (Int head = 0; head < heads_of(out); ++head) visit(Token{batch, row}, head);
    }
  }
}

// The softmax-weighted sum of values. A sink has a logit and no value.
class Softmax {
 public:
  void add(double logit, const Vector* value) {
    if (logit != kHidden) terms_.push_back({logit, value});
  }

  void write(const Results& results, Token token, Int head, const Tensor& gate = {}) const {
    double row_max = kHidden, row_sum = 0;
    for (const Term& term : terms_) row_max = std::max(row_max, term.logit);
    for (const Term& term : terms_) row_sum += std::exp(term.logit - row_max);
    Vector mean(results.channels(), 0.0);
    for (const Term& term : terms_) {
      if (term.value == nullptr) continue;
      const double weight = std::exp(term.logit - row_max) / row_sum;
      for (std::size_t c = 0; c < mean.size(); ++c) mean[c] += weight * (*term.value)[c];
    }
    for (Int c = 0; gate && c < std::ssize(mean); ++c)
      mean[c] /= 1 + std::exp(-load(gate, {token.batch, token.row, head, c}));
    results.write(token, head, mean, row_max + std::log(row_sum));
  }

 private:
  struct Term {
    double logit;
    const Vector* value;
  };
  std::vector<Term> terms_;
};

struct KeyAndValue {
  Vector key, value;
};

void attend_sequence(const core::Call& call, Int index, const Results& results, core::Interrupts& interrupts) {
  const Tensors& tensors = call.tensors;
  const Score& score = call.options.score;
  const Sequence sequence(call, index);
  std::optional<SolBlocks> sol;
  std::vector<bool> exact;  // with Sol, for each block of keys
  const Int group = heads_of(tensors.q) / heads_of(call.cache != nullptr ? call.cache->k : tensors.k);
  std::unordered_map<Int, KeyAndValue> seen;  // a key that no query sees is never loaded, since its page may be gone
  for (Int head = 0; head < heads_of(tensors.q); ++head) {
    if (head % group == 0) seen.clear();
    for (Int i = 0; i < sequence.q_len(); ++i) {
      if (interrupts.should_stop()) return;
      if (call.options.sparsity.tau && head % group == 0 && i == 0)
        sol.emplace(call.options.sparsity, sequence, index, head / group);
      if (sol && i % SolBlocks::kTokens == 0) exact = sol->route(head, i);
      const Vector query = sequence.query(head, i);
      const auto logit_of = [&](const Vector& key) {
        const double logit = sequence.scale() * std::transform_reduce(query.begin(), query.end(), key.begin(), 0.0);
        return score.softcap > 0 ? score.softcap * std::tanh(logit / score.softcap) : logit;
      };
      Softmax softmax;
      for (std::size_t n = 0; sol && n < exact.size(); ++n) {
        const auto& [key, value, size] = sol->blocks()[n];
        if (!exact[n] && size > 0) softmax.add(logit_of(key) + std::log(double(size)), &value);
      }
      for (const Int j : sequence.candidates(head, i)) {
        const double bias = sequence.bias(head, i, j);
        if (bias == kHidden || (sol && !exact[j / SolBlocks::kTokens])) continue;
        KeyAndValue& token = seen[j];
        if (token.key.empty()) token = {sequence.key(head / group, j), sequence.value(head / group, j)};
        softmax.add(logit_of(token.key) + bias, &token.value);
      }
      if (score.sinks) softmax.add(load(score.sinks, {0, 0, 0, head}), nullptr);
      softmax.write(results, sequence.query_token(i), head, call.options.gate);
    }
  }
}

}  // namespace

void attend(const core::Call& call, core::Interrupts& interrupts) {
  const Tensors& tensors = call.tensors;
  const Tensor& offsets = call.options.sequences.q_offsets;
  const Int batch = offsets ? offsets.shape[0] - 1 : batch_of(tensors.q);
  const Results results{tensors.out, tensors.lse, call.options.quantization};
  // Rows that belong to no sequence keep this result: zeros, and an LSE of -infinity.
  for_each_head(tensors.out, [&](Token token, Int head) { Softmax().write(results, token, head); });
  const auto append = [&] {
    for (Int index = 0; call.cache != nullptr && tensors.k && index < batch; ++index) Sequence(call, index).append();
  };
  // Listed slots are read from the pool alone. Any other append is last, so that a ring evicts no key that is needed.
  const bool appends_first = call.options.mask.key_list.slots;
  if (appends_first) append();
  for (Int index = 0; index < batch; ++index) attend_sequence(call, index, results, interrupts);
  if (!appends_first && !interrupts.has_stopped()) append();
}

void merge(std::span<const Partial> parts, const Partial& result) {
  std::vector<Vector> values(parts.size());
  for_each_head(result.out, [&](Token token, Int head) {
    Softmax softmax;
    for (std::size_t i = 0; i < parts.size(); ++i) {
      values[i] = load_head(parts[i].out, token, head);
      const double lse = load(parts[i].lse, {0, token.batch, head, token.row});
      if (!std::isinf(lse)) softmax.add(lse, &values[i]);
    }
    softmax.write({result.out, result.lse, Quantization{}}, token, head);
  });
}

}  // namespace foveal::reference
