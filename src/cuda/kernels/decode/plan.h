// The host side of the decode kernel, which does the transforms, the append and attention for a few tokens in one
// launch.
#pragma once

#include "cuda/family.h"
#include "cuda/kernels/decode/variant.h"

namespace foveal::cuda {

struct DecodePlan {
  DecodeVariant variant;
  Launch launch;
  Range q_lens;
  int tokens, row_blocks, chunk;  // as in DecodeParams
  bool beside_prefill, pairs_heads;
  std::size_t workspace_bytes;
};

const char* decode_unsupported(const rules::Problem& problem, const Target& target);

// The most queries of one sequence that decode should take: at least 1.
int decode_tokens(const rules::Problem& problem, const Target& target);

// No sequence in q_lens may have more than decode_tokens.
DecodePlan plan_decode(const rules::Problem& problem, const Target& target, Range q_lens, bool beside_prefill = false);
void run(const DecodePlan& plan, const rules::Problem& problem, const Runtime& runtime);
std::string describe(const DecodePlan& plan);
KernelSource source_of(const DecodeVariant& variant);

}  // namespace foveal::cuda
