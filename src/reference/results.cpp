#include "reference/results.h"

#include <cmath>

namespace foveal::reference {
namespace {

constexpr Int kBlock = 16;

void store_nvfp4(const Tensor& out, const Quantization& quantization, Token token, Int head, const Vector& x) {
  const Tensor& tiles = quantization.out_block_scales;
  const Int t = quantization.first_out_token + (out.rank == 4 ? token.batch * tokens_of(out) : 0) + token.row;
  const Int width = channels_of(tiles);
  for (Int first = 0; first < std::ssize(x); first += kBlock) {
    double largest = 0;
    for (Int c = first; c < first + kBlock; ++c) {
      if (std::isnan(x[c]) || std::abs(x[c]) > largest) largest = std::abs(x[c]);
    }
    const Int k = (head * std::ssize(x) + first) / kBlock;
    const Int byte = 512 * (t / 128 * (width / 4) + k / 4) + 16 * (t % 32) + 4 * (t % 128 / 32) + k % 4;
    const Index place{0, 0, byte / width, byte % width};
    store(tiles, place, largest / 6);
    const double scale = load(tiles, place);
    const auto relative = [&](Int c) { return scale > 0 ? x[c] / scale : 0; };
    for (Int c = first; c < first + kBlock; c += 2) {
      store_pair(out, {token.batch, token.row, head, c / 2}, relative(c), relative(c + 1));
    }
  }
}

}  // namespace

void Results::write(Token token, Int head, const Vector& x, double log_sum) const {
  const Vector y = scaled(x, scale_of(quantization.out_scale, 0, 0));
  if (out.dtype == DType::kFloat4E2M1x2) {
    store_nvfp4(out, quantization, token, head, y);
  } else {
    store_head(out, token, head, y);
  }
  if (lse) store(lse, {0, token.batch, head, token.row}, log_sum);
}

}  // namespace foveal::reference
