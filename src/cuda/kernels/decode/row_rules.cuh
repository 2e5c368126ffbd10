// The pattern and the bias of a tile's scores. Lane r computes them for row r, and shuffles them to the lanes that hold
// that row's scores.
#pragma once

#include "cuda/kernels/decode/gemm.cuh"
#include "cuda/kernels/decode/row_block.cuh"
#include "rules/bias.h"
#include "rules/pattern.h"

namespace foveal::cuda::decode {

// Both methods change `biases`, which is what each logit will have added. There -infinity hides the key.
template <class T>
class RowRules {
 public:
  FOVEAL_INLINE RowRules(const RowBlock<T>& block, const rules::Sequence& s)
      : block_(block), s_(s), own_bias_(bias_of(ptx::lane())) {}

  FOVEAL_INLINE void hide(Scores<T>& biases, int first_key) const {
    const Query own = block_.query(ptx::lane());
    const u32 own_keys = rules::Pattern(T::kFeatures, block_.p, s_, own.head).shown_from(own.token, first_key);
    for_each_row([&](int n, int r, int row) {
      const u32 shown = ptx::shfl(own_keys, row);
      FOVEAL_UNROLL
      for (int i = r; i < 4; i += 2) biases[n][i] = shown >> lane_key(i) & 1 ? biases[n][i] : -kInfinity;
    });
  }

  FOVEAL_INLINE void add_bias(Scores<T>& biases, int first_key) const {
    const rules::LinearBias own = own_bias_.linear_from(first_key);
    const u32 linear_rows = ptx::vote_ballot(own_bias_.is_linear({first_key, first_key + kTileKeys}));
    for_each_row([&](int n, int r, int row) {
      const rules::LinearBias linear{ptx::shfl(own.first, row), ptx::shfl(own.slope, row)};
      float of_keys[2];
      FOVEAL_UNROLL
      for (int i = 0; i < 2; ++i)
        of_keys[i] = ptx::fma(linear.slope, static_cast<float>(lane_key(2 * i)), linear.first);
      if (!(linear_rows >> row & 1)) {
        const RowBias bias = bias_of(row);
        FOVEAL_UNROLL
        for (int i = 0; i < 2; ++i) of_keys[i] = bias.at(first_key + lane_key(2 * i));
      }
      FOVEAL_UNROLL
      for (int i = r; i < 4; i += 2) biases[n][i] += biases[n][i] == -kInfinity ? 0 : of_keys[i / 2];
    });
  }

 private:
  using RowBias = rules::RowBias<Math<T::kType>>;
  static_assert(T::kRows <= 32);

  // The rows whose scores this lane holds.
  template <class Visit>
  FOVEAL_INLINE static void for_each_row(Visit visit) {
    FOVEAL_UNROLL
    for (int i = 0; i < 2 * T::kRowTiles; ++i)
      visit(i / 2, i % 2, kTileRows * (i / 2) + Layout::row(Layout::row_of(i)));
  }

  FOVEAL_INLINE RowBias bias_of(int row) const {
    const Query query = block_.query(row);
    return {T::kFeatures, block_.p, s_, query.head, query.token};
  }

  const RowBlock<T>& block_;
  const rules::Sequence& s_;
  RowBias own_bias_;
};

}  // namespace foveal::cuda::decode
