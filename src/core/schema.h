// The option schema: every argument of a call under its flat name, such as "rope.table". The table is in schema.cpp.
//
// The C API and Python's binding set options through it, Python takes its conversions and enum names from it, and
// validation and lowering walk it. docs/internals/adding-an-option.md has the steps for a new option.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <variant>

#include "core/backend.h"

namespace foveal::core {

// Holds the structs to which a Call refers, for a caller that sets options by name. Any "cache." option makes the
// cache.
struct Arguments {
  Tensors tensors{};
  std::optional<KVCache> cache{};
  Options options{};

  Call call() const { return {tensors, cache ? &*cache : nullptr, options}; }
};

enum class Kind { kTensor, kInteger, kReal, kFlag, kChoice };
inline constexpr std::array kKindNames{"tensor", "integer", "real", "flag", "choice"};

// A flag is 0 or 1, and a choice is an index of Option::choices.
using Value = std::variant<Tensor, std::int64_t, double>;

// Where an option lies in the public structs.
struct Member {
  Kind kind;
  void (*set)(Arguments& arguments, const Value& value);
  const Tensor* (*tensor)(const Call& call);  // null for a cache's tensor in a call with no cache, and for a scalar
};

// What a tensor holds. This fixes its dtypes, and what Python converts to them.
enum class Contents {
  kOther,    // validate/ checks the dtype, and Python converts nothing
  kLikeQ,    // q's dtype
  kIndices,  // int32. Python narrows int64.
  kWeights,  // float32. Python widens 16 bits.
  kScale,    // the same, and Python also takes a number
};

// An axis of a tensor's shape, as in include/foveal/options.h. With packed queries a batch before kTokens is dropped.
enum class Dim { kNone, kBatch, kBatchOrOne, kBatchPlusOne, kTokens, kHeads, kKvHeads, kDim, kVDim, kPositions };

enum class Written { kNever, kAlways, kByAppend };

struct Option {
  std::string_view name;  // ends in a null character
  Member member;
  Contents contents = Contents::kOther;
  // If a row has these two, an optional tensor needs no code in validate/ or lower/. `lower` runs if it is given.
  std::array<Dim, Tensor::kMaxRank> shape{};
  void (*lower)(const Tensor& tensor, rules::Problem& problem) = nullptr;
  Written written = Written::kNever;
  std::span<const char* const> choices{};  // in the order of the enum
};

std::span<const Option> schema();

// Runs Option::lower for each tensor that is given.
void lower_by_schema(const Call& call, rules::Problem& problem);

// The tensors of a call that have a rank or an address, in the order of the schema.
class GivenTensors {
 public:
  struct Entry {
    const Option* option;
    const Tensor* tensor;
  };
  static constexpr int kCapacity = 64;

  explicit GivenTensors(const Call& call);
  const Entry* begin() const { return entries_.data(); }
  const Entry* end() const { return entries_.data() + count_; }

 private:
  std::array<Entry, kCapacity> entries_;
  int count_ = 0;
};

}  // namespace foveal::core
