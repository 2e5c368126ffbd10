// One pool of a cache, in any format. Its values lack the scale of their head.
#pragma once

#include "foveal/options.h"
#include "reference/heads.h"

namespace foveal::reference {

enum class Kv { kKey, kValue };

class Pool {
 public:
  Pool(const KVCache& cache, Kv kv, bool second = false);

  Int channels() const;
  Vector load(Token token, Int head) const;
  void store(Token token, Int head, const Vector& x) const;
  Vector as_stored(const Vector& x) const;  // what `load` would give after `store`

 private:
  struct Record;
  bool is_nvfp4() const { return pool_.dtype == DType::kFloat4E2M1x2; }
  Record record_of(Token token) const;

  Tensor pool_, block_scales_;
  Int record_bytes_;  // 0 unless the pool holds DeepSeek's records
};

}  // namespace foveal::reference
