// The host side of the decode kernel, which does the transforms, the append and attention for a few tokens in one
// launch.
#pragma once

#include "cuda/families.h"
#include "cuda/kernels/decode/variant.h"

namespace foveal::cuda {

extern const Family kDecodeFamily;

struct DecodeStep final : Step {
  DecodeVariant variant;
  Launch launch;
  Range q_lens;
  int tokens, row_blocks, token_blocks, chunk;  // as in DecodeParams
  bool beside_prefill, pairs_heads;

  void run(Runtime& runtime) const override;
  std::string describe() const override;
  std::vector<KernelSource> kernels() const override { return {source_of(variant)}; }
};

const char* decode_unsupported(const rules::Problem& problem, const Target& target);

// The most rows that a CTA has registers for.
int most_decode_rows(const rules::Problem& problem);

// The most queries of one sequence that decode should take: at least 1.
int decode_tokens(const rules::Problem& problem, const Target& target);

// No sequence in q_lens may have more than decode_tokens.
DecodeStep plan_decode(const rules::Problem& problem, const Target& target, Range q_lens, bool beside_prefill = false);

}  // namespace foveal::cuda
