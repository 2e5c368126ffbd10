#include "core/validate/footprint.h"

#include <set>

#include "random_data.h"

namespace foveal::test {
namespace {

using core::footprint_of;

Tensor random_view(Data& random) {
  Tensor view{.dtype = random.pick({DType::kInt8, DType::kFloat16, DType::kFloat32}), .rank = 1 + random.below(4)};
  view.data = reinterpret_cast<void*>(std::uintptr_t{1} << 20 | random.below(64) * core::bytes_of(view.dtype));
  for (int axis = 0; axis < view.rank; ++axis) {
    view.shape[axis] = random.one_in(30) ? 0 : 1 + random.below(4);
    view.strides[axis] = random.below(random.pick({4, 40})) * random.pick({1, 1, 2, -1});
  }
  return view;
}

std::set<Int> bytes_in(const Tensor& view) {
  std::set<Int> bytes;
  const int size = core::bytes_of(view.dtype);
  for_each_index(view, [&](const Index& i) {
    const Int offset = std::inner_product(i.end() - view.rank, i.end(), view.strides.begin(), Int{0});
    for (int byte = 0; byte < size; ++byte) bytes.insert(reinterpret_cast<Int>(view.data) + offset * size + byte);
  });
  return bytes;
}

TEST(Footprint, ViewsOverlapIfTheyShareAByte) {
  Data random(0);
  int overlapping = 0, interleaved = 0;
  for (int i = 0; i < 10000; ++i) {
    const Tensor a = random_view(random), b = random_view(random);
    const std::set<Int> of_a = bytes_in(a);
    const bool share = std::ranges::any_of(bytes_in(b), [&](Int byte) { return of_a.contains(byte); });
    ASSERT_EQ(core::overlap(footprint_of("a", a), footprint_of("b", b)), share) << i;
    overlapping += share ? 1 : 0;
    interleaved += !share && footprint_of("a", a).meets(footprint_of("b", b)) ? 1 : 0;
  }
  EXPECT_GT(std::min(overlapping, interleaved), 1000);
}

TEST(Footprint, LargeCachesMayInterleaveAlongAnyAxis) {
  for (int axis = 0; axis < 4; ++axis) {
    Tensor k = contiguous(reinterpret_cast<void*>(4096), DType::kFloat16, {1 << 24, 256, 8, 128});
    const Int half = k.strides[axis];
    for (int outer = 0; outer <= axis; ++outer) k.strides[outer] *= 2;
    Tensor v = k;
    v.data = reinterpret_cast<void*>(4096 + 2 * half);
    EXPECT_FALSE(core::overlap(footprint_of("k", k), footprint_of("v", v))) << axis;
  }
}

}  // namespace
}  // namespace foveal::test
