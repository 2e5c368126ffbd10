// The pattern and the bias of a tile's scores. Lane r works them out for row r, and hands them to the lanes that hold
// that row's scores.
#pragma once

#include "cuda/kernels/decode/gemm.cuh"
#include "cuda/kernels/decode/row_block.cuh"
#include "rules/bias.h"
#include "rules/pattern.h"

namespace foveal::cuda::decoding {

// Both methods change what is added to each logit, in which -infinity hides the key.
class RowRules {
 public:
  FOVEAL_INLINE RowRules(const RowBlock& block, const rules::Sequence& s)
      : block_(block), s_(s), own_bias_(bias_of(ptx::lane())) {}

  FOVEAL_INLINE void hide(Scores& biases, int first_key) const {
    const Query own = block_.query(ptx::lane());
    const u32 own_keys = rules::Pattern(kFeatures, block_.p, s_, own.head).shown_from(own.token, first_key);
    for_each_row([&](int n, int r, int row) {
      const u32 shown = ptx::shfl(own_keys, row);
      FOVEAL_UNROLL
      for (int i = r; i < 4; i += 2) biases[n][i] = shown >> lane_key(i) & 1 ? biases[n][i] : -kInfinity;
    });
  }

  FOVEAL_INLINE void add_bias(Scores& biases, int first_key) const {
    const rules::LinearBias own_line = own_bias_.linear_from(first_key);
    const u32 lines = ptx::vote_ballot(own_bias_.is_linear({first_key, first_key + kTileKeys}));
    for_each_row([&](int n, int r, int row) {
      const rules::LinearBias line{ptx::shfl(own_line.first, row), ptx::shfl(own_line.slope, row)};
      float of_keys[2];
      FOVEAL_UNROLL
      for (int i = 0; i < 2; ++i) of_keys[i] = ptx::fma(line.slope, static_cast<float>(lane_key(2 * i)), line.first);
      if (!(lines >> row & 1)) {
        const RowBias bias = bias_of(row);
        FOVEAL_UNROLL
        for (int i = 0; i < 2; ++i) of_keys[i] = bias.at(first_key + lane_key(2 * i));
      }
      FOVEAL_UNROLL
      for (int i = r; i < 4; i += 2) biases[n][i] += biases[n][i] == -kInfinity ? 0 : of_keys[i / 2];
    });
  }

 private:
  using RowBias = rules::RowBias<Math<kType>>;
  static_assert(kRows <= 32);

  // The rows whose scores this lane holds.
  template <class Visit>
  FOVEAL_INLINE static void for_each_row(Visit visit) {
    FOVEAL_UNROLL
    for (int i = 0; i < 2 * kRowTiles; ++i) visit(i / 2, i % 2, kTileRows * (i / 2) + lane_row(i));
  }

  FOVEAL_INLINE RowBias bias_of(int row) const {
    const Query query = block_.query(row);
    return {kFeatures, block_.p, s_, query.head, query.token};
  }

  const RowBlock& block_;
  const rules::Sequence& s_;
  RowBias own_bias_;
};

}  // namespace foveal::cuda::decoding
