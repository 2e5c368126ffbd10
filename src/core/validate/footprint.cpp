#include "core/validate/footprint.h"

#include <array>

#include "core/errors.h"
#include "core/tensors.h"
#include "rules/basics.h"

namespace foveal::core {
namespace {

u64 magnitude(i64 x) { return x < 0 ? -u64(x) : u64(x); }

// The set of sums n1 * step1 + n2 * step2 + ..., where each n runs from 0 to its term's `most`.
class Sums {
 public:
  // Adds a term for each axis of a view, and one for the bytes of an element.
  void add(const Tensor& tensor) {
    const i64 bytes = bytes_of(tensor.dtype);
    add({1, bytes - 1});
    for (int axis = 0; axis < tensor.rank; ++axis) {
      if (tensor.shape[axis] > 1) add({i64(magnitude(tensor.strides[axis])) * bytes, tensor.shape[axis] - 1});
    }
  }

  bool may_contain(i64 target) {
    const i64 reach = join_terms();
    return search(count_, reach, target);
  }

 private:
  struct Term {
    i64 step, most;
  };

  // Keeps the terms sorted by step.
  void add(Term term) {
    if (term.step == 0) return;
    int place = count_++;
    for (; place > 0 && terms_[place - 1].step > term.step; --place) terms_[place] = terms_[place - 1];
    terms_[place] = term;
  }

  // Merges terms as contiguous axes merge, which leaves two or three for usual layouts. Returns the largest sum.
  i64 join_terms() {
    int last = 0;
    i64 reach = terms_[0].step * terms_[0].most;
    for (int i = 1; i < count_; ++i) {
      Term &low = terms_[last], high = terms_[i];
      reach += high.step * high.most;
      if (high.step <= low.step * (low.most + 1) && high.step % low.step == 0) {
        low.most += high.step / low.step * high.most;
      } else {
        terms_[++last] = high;
      }
    }
    count_ = last + 1;
    return reach;
  }

  // Whether the first `count` terms, whose largest sum is `reach`, can sum to `target`.
  bool search(int count, i64 reach, i64 target) {
    if (count == 0) return target == 0;
    const auto [step, most] = terms_[count - 1];
    const i64 rest = reach - step * most;
    for (i64 taken = min(most, target / step); taken >= 0 && target - taken * step <= rest; --taken) {
      if (--tries_ < 0 || search(count - 1, rest, target - taken * step)) return true;
    }
    return false;
  }

  std::array<Term, 2 * (Tensor::kMaxRank + 1)> terms_{};
  int count_ = 0, tries_ = 1 << 20;
};

}  // namespace

Footprint footprint_of(const char* name, const Tensor& tensor) {
  unsigned __int128 below = 0, above = 1;  // elements
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const unsigned __int128 steps = max<i64>(tensor.shape[axis] - 1, 0);
    (tensor.strides[axis] < 0 ? below : above) += steps * magnitude(tensor.strides[axis]);
  }
  const u64 bytes = bytes_of(tensor.dtype);
  if ((below + above) >> kMaxSpanBits != 0 || u64(below + above) * bytes >> kMaxSpanBits != 0) {
    refuse(name, " has shape ", shape_of(tensor), " and strides ", strides_of(tensor), "; it must span less than 2^",
           kMaxSpanBits, " bytes");
  }
  if (is_empty(tensor)) return {name, &tensor, 0, 0};
  const auto first = reinterpret_cast<std::uintptr_t>(tensor.data);
  return {name, &tensor, first - u64(below) * bytes, first + u64(above) * bytes};
}

// A shared byte is at a.begin + x and at b.end - 1 - y, for offsets x of a and y of b. So x + y must be the difference.
bool overlap(const Footprint& a, const Footprint& b) {
  if (!a.meets(b)) return false;
  Sums sums;
  sums.add(*a.tensor);
  sums.add(*b.tensor);
  return sums.may_contain(i64(b.end - 1 - a.begin));
}

}  // namespace foveal::core
