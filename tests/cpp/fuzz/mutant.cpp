#include "mutant.h"

#include <cstring>

namespace foveal::test {
namespace {

constexpr Int kLeast = std::numeric_limits<Int>::min(), kMost = std::numeric_limits<Int>::max();
constexpr double kMostBytes = 1 << 19, kMostElements = 1 << 17;

int axes_of(const Tensor& tensor) { return std::clamp(tensor.rank, 0, Tensor::kMaxRank); }

bool holds_indices(const Tensor& tensor) { return tensor.dtype == DType::kInt32 || tensor.dtype == DType::kInt64; }

// In floating point, so that nothing overflows, and nothing is shared with the code under test.
struct Claim {
  double low = 0, high = 0;  // bytes from the first element
  double elements = 1;       // counting an empty axis as 1
  bool empty = false, possible = true;

  explicit Claim(const Tensor& tensor) : high(core::bytes_of(tensor.dtype)), possible(tensor.rank == axes_of(tensor)) {
    for (int axis = 0; axis < axes_of(tensor); ++axis) {
      const double size = std::max<double>(tensor.shape[axis], 1);
      (tensor.strides[axis] < 0 ? low : high) += (size - 1) * tensor.strides[axis] * core::bytes_of(tensor.dtype);
      elements *= size;
      empty |= tensor.shape[axis] == 0;
      possible &= tensor.shape[axis] >= 0;
    }
    possible &= high - low < 0x1p57;
  }

  bool is_small() const { return possible && high - low <= kMostBytes && elements <= kMostElements; }
};

// Row-major, unless the sizes overflow.
void close_gaps(Tensor& tensor) {
  std::uint64_t stride = 1;
  for (int axis = axes_of(tensor) - 1; axis >= 0; --axis) {
    tensor.strides[axis] = Int(stride);
    stride *= tensor.shape[axis];
  }
}

// An index wraps around each axis.
char* element(const Tensor& tensor, const Index& index) {
  Int offset = 0;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    offset += index[Tensor::kMaxRank - tensor.rank + axis] % tensor.shape[axis] * tensor.strides[axis];
  }
  return static_cast<char*>(tensor.data) + offset * core::bytes_of(tensor.dtype);
}

}  // namespace

Int Mutant::odd_integer(Int near) {
  const auto nudged = [&](std::uint64_t value) { return Int(value + random_.pick({-1, 0, 1})); };
  switch (random_.below(6)) {
    case 0:
      return nudged(0);
    case 1:
      return nudged(near);
    case 2:
      return random_.below(40);
    case 3:
      return nudged(std::uint64_t{1} << random_.below(64));
    case 4:
      return nudged(std::uint64_t{1} << random_.pick({7, 28, 29, 29, 30, 31, 32}));
    default:
      return random_.pick<Int>(
          {Int(-std::uint64_t(near)), Int(2 * std::uint64_t(near)), -(Int{1} << 31), kLeast, kMost});
  }
}

double Mutant::odd_number() {
  const double size = random_.pick({0.0, 1.0, 0.5, 30.0, 1e-320, 1e-45, 1e-38, 3e38, 1e39, 1e308, kInf, kNaN});
  return random_.one_in(4) ? -size : size;
}

Mutant::View& Mutant::any_given() {
  for (int tries = 0;; ++tries) {
    View& view = views_[random_.below(std::ssize(views_))];
    if (*view.tensor || tries > 100) return view;
  }
}

void Mutant::mutate() {
  const bool enlarges = random_.one_in(5);
  for (int count = random_.pick({1, 1, 1, 2, 2, 3, 5}); count > 0; --count) {
    const int kind = random_.below(10);
    if (enlarges && kind < 8) {
      resize_everywhere((Int{1} << (8 + random_.below(22))) - random_.below(2));
    } else if (kind < 2) {
      resize_everywhere(random_.one_in(2) ? random_.below(3) : random_.pick({5, 16, 17, 64, 129, 256, 576, 577}));
    } else if (kind < 4) {
      mutate_view(any_given());
    } else if (kind < 8) {
      mutate_memory(any_given());
    } else {
      scalars_[random_.below(std::ssize(scalars_))]();
    }
  }
}

// Tensors that agreed on a size still do, so that the call has a chance to be valid.
void Mutant::resize_everywhere(Int size) {
  const Tensor& example = *views_[random_.one_in(2) ? 0 : &any_given() - views_.data()].tensor;
  const Int old = example.shape[random_.below(std::max(axes_of(example), 1))];
  const bool broadcasts = size > 1000 && random_.one_in(2);
  note("every size of ", old, " = ", size, broadcasts ? ", and inputs broadcast" : "");
  for (const View& view : views_) {
    Tensor& tensor = *view.tensor;
    if (std::count(tensor.shape.begin(), tensor.shape.begin() + axes_of(tensor), old) == 0) continue;
    std::ranges::replace(tensor.shape, old, size);
    close_gaps(tensor);
    for (int axis = 0; broadcasts && !view.written && axis < axes_of(tensor); ++axis) {
      if (tensor.shape[axis] > 1000) tensor.strides[axis] = 0;
    }
  }
  for (const View& view : views_) {
    if (view.host && view.offset == 0) view.tensor->strides = views_[*view.host].tensor->strides;
  }
}

void Mutant::mutate_view(View& view) {
  Tensor& tensor = *view.tensor;
  const int axis = random_.below(std::max(axes_of(tensor), 1));
  switch (random_.below(12)) {
    case 0:
      tensor = {};
      return note(view.name, " is absent");
    case 1:
      return note(view.name, ".rank = ", tensor.rank = random_.below(7) - 1);
    case 2:
      return note(view.name, ".dtype = ", tensor.dtype = DType(random_.below(14) - 1));
    case 3:  // no two agree on a GPU, since the memory is the host's
      tensor.device = {Device::Kind(random_.below(3)), int(&view - views_.data()) - 1};
      return note(view.name, ".device = ", tensor.device);
    case 4: {
      View& taker = views_[random_.below(std::ssize(views_))];
      *taker.tensor = tensor;
      taker.source = view.source;
      return note(taker.name, " is a copy of ", view.name);
    }
    case 5:
    case 6:
    case 7:
      note(view.name, ".shape[", axis, "] = ", change(tensor.shape[axis]));
      if (random_.one_in(2)) close_gaps(tensor);
      return;
    default:
      return note(view.name, ".strides[", axis, "] = ", change(tensor.strides[axis]));
  }
}

void Mutant::mutate_memory(View& view) {
  const int kind = random_.below(12);
  if (kind == 0) {
    view.null = true;
    note(view.name, " is null");
  } else if (kind == 1) {
    note(view.name, " is ", view.offset = random_.pick({1, 2, 4, 8}), " bytes past an aligned address");
  } else if (kind == 2) {
    const View& host = any_given();
    const auto is_guest = [&](const View& other) { return other.host == &view - views_.data(); };
    if (&host == &view || host.host || std::ranges::any_of(views_, is_guest)) return;
    view.host = &host - views_.data();
    view.offset = 4 * (random_.below(random_.pick({1, 4, 64, 1024})) - random_.below(2));
    note(view.name, " starts ", view.offset, " bytes into ", host.name);
  } else {
    View* odd = &view;
    for (int tries = 0; tries < 3 && !holds_indices(*odd->tensor); ++tries) odd = &any_given();
    ++odd->odd_values;
  }
}

void Mutant::allocate() {
  for (Int i = 0; i < std::ssize(views_); ++i) {
    if (!views_[i].host) allocate_group(i);
  }
}

void Mutant::allocate_group(Int host) {
  std::vector<View*> members;
  double low = kInf, high = -kInf;
  bool small = true, written = false;
  for (View& view : views_) {
    if (view.host.value_or(&view - views_.data()) != host || !*view.tensor) continue;
    const Claim claim(*view.tensor);
    view.tensor->data = view.null ? nullptr : reinterpret_cast<void*>((std::uintptr_t(host + 1) << 57) + view.offset);
    if (view.null || !claim.possible) continue;
    members.push_back(&view);
    small &= claim.is_small();
    written |= view.written;
    if (claim.empty) continue;
    low = std::min(low, claim.low + view.offset);
    high = std::max(high, claim.high + view.offset);
  }
  backed_ &= small;
  if (!small || low > high) return;

  // Only a view that should be misaligned has slack before it.
  const auto slack = Int(members.size() == 1 ? members[0]->offset % 16 + 16 : 0) % 16;
  char* start = buffers_.emplace_back(Buffer{std::vector<char>(slack + Int(high - low)), written}).bytes.data();
  for (const View* view : members) {
    if (Claim(*view->tensor).empty) continue;
    view->tensor->data = start + slack + (view->offset - Int(low));
    fill(*view);
  }
}

void Mutant::fill(const View& view) {
  const Tensor &tensor = *view.tensor, &source = view.source;
  const int bytes = core::bytes_of(tensor.dtype);
  const bool copies = source && !core::is_empty(source) && core::bytes_of(source.dtype) == bytes;
  if (copies && holds_indices(tensor)) {
    for_each_index(tensor, [&](const Index& i) { std::memcpy(element(tensor, i), element(source, i), bytes); });
  } else if (copies) {  // which number lies where decides nothing
    const Claim claim(tensor);
    const auto period = Int(Claim(source).high), end = Int(claim.high);
    for (auto at = Int(claim.low); at < end; at += period) {
      std::memcpy(static_cast<char*>(tensor.data) + at, source.data, std::min(period, end - at));
    }
  }

  for (int count = 0; count < view.odd_values; ++count) {
    char* place = element(tensor, {random_.below(999), random_.below(999), random_.below(999), random_.below(999)});
    if (tensor.dtype == DType::kInt64) {  // which a double cannot always hold
      const Int odd = odd_integer(0);
      std::memcpy(place, &odd, bytes);
      note(view.name, " holds ", odd, " at byte ", place - static_cast<char*>(tensor.data));
      continue;
    }
    alignas(8) char value[8];
    std::memcpy(value, place, bytes);
    const Tensor scalar = contiguous(value, tensor.dtype, {1});
    const double odd =
        tensor.dtype == DType::kInt32 ? int(odd_integer(Int(reference::load(scalar, {})))) : odd_number();
    if (tensor.dtype >= DType::kFloat16 && tensor.dtype <= DType::kInt8) reference::store(scalar, {}, odd);
    std::memcpy(place, value, bytes);
    note(view.name, " holds ", odd, " at byte ", place - static_cast<char*>(tensor.data));
  }
}

bool Mutant::survives(const std::function<void()>& call) {
  const std::vector<Buffer> before = buffers_;
  bool succeeded = true;
  try {
    call();
  } catch (const std::invalid_argument&) {
    succeeded = false;
  }
  for (std::size_t i = 0; i < before.size(); ++i) {
    if ((succeeded && before[i].written) || buffers_[i].bytes == before[i].bytes) continue;
    throw std::logic_error(succeeded ? "an input was written" : "memory was written before a refusal");
  }
  const auto lacks_rank = [](const View& view) { return view.tensor->rank == 0 && view.tensor->data != nullptr; };
  if (succeeded && std::ranges::any_of(views_, lacks_rank)) throw std::logic_error("a tensor was ignored");
  return succeeded;
}

}  // namespace foveal::test
