// Sol-Attn's blocks for one KV head of one sequence, as docs/contract.md defines them.
#pragma once

#include "reference/sequence.h"

namespace foveal::reference {

class SolBlocks {
 public:
  static constexpr Int kTokens = 64;

  struct Block {
    Vector key, value;  // the means
    Int size = 0;
  };

  SolBlocks(const Sol& sol, const Sequence& sequence, Int index, Int kv_head);

  const std::vector<Block>& blocks() const { return blocks_; }

  // For each block of keys, whether it is exact for the block of queries that holds query i.
  std::vector<bool> route(Int head, Int i) const;

 private:
  bool is_kept(Int block) const;

  const Sol& sol_;
  const Sequence& sequence_;
  Int index_;
  std::vector<Block> blocks_;
  Vector mean_, variance_;
};

}  // namespace foveal::reference
