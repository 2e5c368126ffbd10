// One attention layer of a language model on the CPU: a prompt, then a token at a time, with RoPE and a paged cache.
#include <foveal/foveal.h>
#include <foveal/tables.h>

#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

namespace {

using foveal::contiguous;
using enum foveal::DType;

constexpr int kHeads = 8, kKvHeads = 2, kDim = 64;
constexpr int kPages = 4, kPageSize = 16, kCapacity = kPages * kPageSize;

std::vector<float> rope_table() {
  std::vector<float> table(kCapacity * kDim);
  foveal::fill_rope_table(contiguous(table.data(), kFloat32, {kCapacity, kDim / 2, 2}),
                          {.theta = 500000, .scaling = foveal::Llama3Scaling{}});
  return table;
}

// The caller owns all memory. On a GPU these would be device allocations, passed with foveal::Device::cuda().
class Layer {
 public:
  explicit Layer(foveal::Backend backend) : backend_(backend) {}

  // Prefill and decode are the same call.
  std::vector<float> step(int tokens, const std::vector<float>& q, const std::vector<float>& k,
                          const std::vector<float>& v) {
    std::vector<float> out(q.size());
    const foveal::Tensors tensors{.q = contiguous(q.data(), kFloat32, {1, tokens, kHeads, kDim}),
                                  .k = contiguous(k.data(), kFloat32, {1, tokens, kKvHeads, kDim}),
                                  .v = contiguous(v.data(), kFloat32, {1, tokens, kKvHeads, kDim}),
                                  .out = contiguous(out.data(), kFloat32, {1, tokens, kHeads, kDim})};
    const foveal::KVCache cache{.k = contiguous(keys_.data(), kFloat32, {kPages, kPageSize, kKvHeads, kDim}),
                                .v = contiguous(values_.data(), kFloat32, {kPages, kPageSize, kKvHeads, kDim}),
                                .lengths = contiguous(&length_, kInt32, {1}),
                                .page_table = contiguous(page_table_.data(), kInt32, {1, kPages})};
    const foveal::Options options{.rope = {.table = contiguous(rope_.data(), kFloat32, {kCapacity, kDim / 2, 2})}};

    foveal::cached_attention(tensors, cache, options, {.backend = backend_});
    length_ += tokens;  // a model does this once, after its last layer
    return out;
  }

 private:
  foveal::Backend backend_;
  std::vector<float> keys_ = std::vector<float>(kCapacity * kKvHeads * kDim), values_ = keys_;
  std::vector<int> page_table_{2, 0, 3, 1};
  std::vector<float> rope_ = rope_table();
  int length_ = 0;
};

// Stands for a projection of the hidden states.
std::vector<float> project(int tokens, int heads, std::mt19937& generator) {
  std::vector<float> x(tokens * heads * kDim);
  std::normal_distribution<float> normal;
  for (float& value : x) value = normal(generator);
  return x;
}

}  // namespace

int main() {
  Layer layer(foveal::Backend::kAuto), reference(foveal::Backend::kReference);
  std::mt19937 generator;
  for (const int tokens : {40, 1, 1, 1}) {
    const auto q = project(tokens, kHeads, generator);
    const auto k = project(tokens, kKvHeads, generator), v = project(tokens, kKvHeads, generator);
    const auto out = layer.step(tokens, q, k, v), expected = reference.step(tokens, q, k, v);

    double squares = 0;
    for (std::size_t i = 0; i < out.size(); ++i) squares += std::pow(out[i] - expected[i], 2);
    const double error = std::sqrt(squares / double(out.size()));
    std::printf("%s of %d: RMS error %.1e against float64\n", tokens > 1 ? "prefill" : "decode", tokens, error);
    if (!(error < 1e-5)) return 1;
  }
}
