// The public API, as users' code relies on it. Add a line here for what is new, and change none.
#include <gtest/gtest.h>

#include <ranges>
#include <type_traits>

#include "foveal/foveal.h"
#include "foveal/tables.h"

namespace foveal {
namespace {

using Int = std::int64_t;
using Bound = std::optional<Int>;
using Number = std::optional<double>;

template <class Struct, class Type>
struct Field {
  Type Struct::*member;
  Type usual;
};

template <class Type, class Struct>
Field<Struct, Type> field(Type Struct::*member, std::type_identity_t<Type> usual = {}) {
  return {member, usual};
}

// A field that is a group is left to its own record.
template <class Type>
bool is_usual(const Type& value, const Type& usual) {
  if constexpr (std::is_scalar_v<Type> || std::ranges::range<Type>) return value == usual;
  if constexpr (std::is_class_v<Type> && std::is_constructible_v<bool, Type>) return !value;  // a tensor or an optional
  return true;
}

// Whether the struct starts with these fields, in this order and with none between them, and has their defaults.
template <class Struct, class... Type>
testing::AssertionResult starts_with(const Struct& defaults, const Field<Struct, Type>&... fields) {
  static_assert(std::is_aggregate_v<Struct> && requires { Struct{Type{}...}; });
  testing::AssertionResult result = testing::AssertionSuccess();
  std::size_t end = 0, count = 0;
  const auto check = [&]<class T>(const T& value, const T& usual) {
    const std::size_t offset = reinterpret_cast<const char*>(&value) - reinterpret_cast<const char*>(&defaults);
    if (offset - end >= alignof(T)) result = testing::AssertionFailure() << "field " << count << " has moved";
    if (!is_usual(value, usual)) result = testing::AssertionFailure() << "field " << count << " has a new default";
    end = offset + sizeof(T);
    ++count;
  };
  (check(defaults.*fields.member, fields.usual), ...);
  return result;
}

template <class... Enum>
constexpr bool count_from_zero(Enum... values) {
  int next = 0;
  return ((int(values) == next++) && ...);
}

// It also has to link.
template <class Function>
bool is_defined(Function* function) {
  Function* volatile address = function;
  return address != nullptr;
}

TEST(Surface, Tensors) {
  using enum DType;
  static_assert(count_from_zero(kFloat16, kBFloat16, kFloat32, kFloat64, kInt32, kBool, kFloat8E4M3, kInt8,
                                kFloat4E2M1x2, kInt64, kFloat8E5M2, kUInt8));
  static_assert(count_from_zero(Device::Kind::kCpu, Device::Kind::kCuda));
  static_assert(Device::cuda() == Device{Device::Kind::kCuda, 0} && Device::cuda(1) == Device{Device::Kind::kCuda, 1});
  static_assert(Tensor::kMaxRank == 4);

  using PerAxis = std::array<Int, 4>;
  EXPECT_TRUE(starts_with(Tensor{}, field<void*>(&Tensor::data), field<DType>(&Tensor::dtype, kFloat32),
                          field<Device>(&Tensor::device), field<int>(&Tensor::rank), field<PerAxis>(&Tensor::shape),
                          field<PerAxis>(&Tensor::strides)));
  EXPECT_TRUE(
      starts_with(Tensor{}.device, field<Device::Kind>(&Device::kind, Device::Kind::kCpu), field<int>(&Device::index)));
  EXPECT_TRUE(starts_with(Tensors{}, field<Tensor>(&Tensors::q), field<Tensor>(&Tensors::k), field<Tensor>(&Tensors::v),
                          field<Tensor>(&Tensors::out), field<Tensor>(&Tensors::lse)));
  EXPECT_TRUE(starts_with(Partial{}, field<Tensor>(&Partial::out), field<Tensor>(&Partial::lse)));

  EXPECT_TRUE(is_defined<Tensor(const void*, DType, std::initializer_list<Int>, Device)>(contiguous));
  const Tensor given = contiguous(nullptr, kFloat32, {1});
  EXPECT_TRUE(given && given.device == Device{});
}

TEST(Surface, Options) {
  const Options options;
  EXPECT_TRUE(starts_with(options, field<Sequences>(&Options::sequences), field<Inputs>(&Options::inputs),
                          field<Rope>(&Options::rope), field<Mask>(&Options::mask), field<Score>(&Options::score),
                          field<Quantization>(&Options::quantization), field<bool>(&Options::batch_invariant),
                          field<Sol>(&Options::sparsity), field<Tensor>(&Options::gate),
                          field<Tensor>(&Options::prefixes)));
  EXPECT_TRUE(starts_with(options.sparsity, field<Number>(&Sol::tau), field<Tensor>(&Sol::keep)));
  EXPECT_TRUE(starts_with(options.sequences, field<Tensor>(&Sequences::q_offsets),
                          field<Tensor>(&Sequences::kv_offsets), field<Tensor>(&Sequences::q_lengths),
                          field<Tensor>(&Sequences::kv_lengths), field<Bound>(&Sequences::max_q_len),
                          field<Bound>(&Sequences::max_kv_len)));
}

TEST(Surface, InputsAndRope) {
  const Options options;
  EXPECT_TRUE(starts_with(options.inputs, field<QKV>(&Inputs::qkv_bias), field<QKNorm>(&Inputs::qk_norm),
                          field<Tensor>(&Inputs::logn)));
  EXPECT_TRUE(
      starts_with(options.inputs.qkv_bias, field<Tensor>(&QKV::q), field<Tensor>(&QKV::k), field<Tensor>(&QKV::v)));
  EXPECT_TRUE(starts_with(options.inputs.qk_norm, field<Tensor>(&QKNorm::q), field<Tensor>(&QKNorm::k),
                          field<double>(&QKNorm::epsilon, 1e-6), field<Tensor>(&QKNorm::v),
                          field<bool>(&QKNorm::across_heads)));

  static_assert(count_from_zero(Rope::Style::kNeox, Rope::Style::kGptj));
  EXPECT_TRUE(
      starts_with(options.rope, field<Tensor>(&Rope::table), field<Rope::Style>(&Rope::style, Rope::Style::kNeox),
                  field<Int>(&Rope::first_channel), field<Tensor>(&Rope::axes), field<Tensor>(&Rope::positions),
                  field<Tensor>(&Rope::position_offsets), field<Tensor>(&Rope::cos), field<Tensor>(&Rope::sin)));
}

TEST(Surface, Mask) {
  static_assert(count_from_zero(Causal::kNone, Causal::kBottomRight, Causal::kTopLeft));
  static_assert(count_from_zero(BitMask::Layout::kRows, BitMask::Layout::kTensorRtLlm));
  const Mask mask = Options{}.mask;
  EXPECT_TRUE(starts_with(mask, field<std::optional<Causal>>(&Mask::causal), field<Window>(&Mask::window),
                          field<Tensor>(&Mask::dense), field<Bound>(&Mask::chunk), field<Tensor>(&Mask::prefix_lengths),
                          field<Int>(&Mask::sink_tokens), field<std::optional<BlockSparse>>(&Mask::block_sparse),
                          field<BlockMap>(&Mask::block_map), field<BitMask>(&Mask::bit_mask), field<Tree>(&Mask::tree),
                          field<KeyList>(&Mask::key_list)));
  EXPECT_TRUE(starts_with(mask.window, field<Bound>(&Window::left), field<Bound>(&Window::right)));
  EXPECT_TRUE(starts_with(BlockSparse{}, field<Int>(&BlockSparse::block_size, 64),
                          field<Int>(&BlockSparse::local_blocks, 1), field<Int>(&BlockSparse::vertical_stride, 1),
                          field<Int>(&BlockSparse::head_step)));
  EXPECT_TRUE(starts_with(mask.block_map, field<Tensor>(&BlockMap::keep), field<Int>(&BlockMap::rows, 128),
                          field<Int>(&BlockMap::keys, 128)));
  EXPECT_TRUE(starts_with(mask.bit_mask, field<Tensor>(&BitMask::words),
                          field<BitMask::Layout>(&BitMask::layout, BitMask::Layout::kRows),
                          field<Tensor>(&BitMask::first_rows)));
  EXPECT_TRUE(starts_with(mask.tree, field<Tensor>(&Tree::words), field<Tensor>(&Tree::depths)));
  EXPECT_TRUE(starts_with(mask.key_list, field<Tensor>(&KeyList::indices), field<Int>(&KeyList::rows, 1),
                          field<Int>(&KeyList::keys, 1), field<Tensor>(&KeyList::counts),
                          field<bool>(&KeyList::slots)));
}

TEST(Surface, Score) {
  const Score score = Options{}.score;
  EXPECT_TRUE(starts_with(score, field<Number>(&Score::scale), field<double>(&Score::softcap),
                          field<Tensor>(&Score::sinks), field<Alibi>(&Score::alibi),
                          field<RelativeBias>(&Score::relative_bias)));
  EXPECT_TRUE(starts_with(score.alibi, field<Tensor>(&Alibi::slopes), field<bool>(&Alibi::scaled),
                          field<bool>(&Alibi::symmetric)));
  EXPECT_TRUE(starts_with(score.relative_bias, field<Tensor>(&RelativeBias::table),
                          field<Int>(&RelativeBias::max_distance), field<bool>(&RelativeBias::bidirectional)));
}

TEST(Surface, Quantization) {
  static_assert(count_from_zero(Precision::kNative, Precision::kEightBit, Precision::kFp8, Precision::kInt8));
  EXPECT_TRUE(starts_with(Options{}.quantization, field<Precision>(&Quantization::precision, Precision::kNative),
                          field<QKV>(&Quantization::qkv_scales), field<Tensor>(&Quantization::out_scale),
                          field<Tensor>(&Quantization::out_block_scales), field<Int>(&Quantization::first_out_token)));
}

TEST(Surface, Cache) {
  const KVCache cache;
  EXPECT_TRUE(starts_with(cache, field<Tensor>(&KVCache::k), field<Tensor>(&KVCache::v),
                          field<Tensor>(&KVCache::lengths), field<Tensor>(&KVCache::page_table),
                          field<Tensor>(&KVCache::left_padding), field<bool>(&KVCache::lengths_include_new),
                          field<Tensor>(&KVCache::v_page_table), field<Tensor>(&KVCache::second_k),
                          field<Tensor>(&KVCache::second_v), field<std::optional<Ring>>(&KVCache::ring),
                          field<bool>(&KVCache::position_shift), field<Beams>(&KVCache::beams),
                          field<Tensor>(&KVCache::k_scale), field<Tensor>(&KVCache::v_scale),
                          field<Tensor>(&KVCache::k_block_scales), field<Tensor>(&KVCache::v_block_scales)));
  EXPECT_TRUE(starts_with(Ring{}, field<Bound>(&Ring::size), field<Bound>(&Ring::start)));
  EXPECT_TRUE(starts_with(cache.beams, field<Tensor>(&Beams::indirection), field<Tensor>(&Beams::prompt_lengths)));
}

TEST(Surface, ContextAndErrors) {
  using enum Backend;
  static_assert(count_from_zero(kAuto, kReference, kCpu, kCudaPortable, kCudaHopper));
  static_assert(Fault::kBadLength == 1 && kBadPage == 2 && kBadPosition == 4 && kBadBeam == 8 && kBadScale == 16 &&
                kBadEntry == 32);
  static_assert(kStateBytes >= sizeof(int) && kMaxPartials >= 32);  // either may grow
  static_assert(kPrefixLevels == 4);
  static_assert(std::is_convertible_v<TypeError*, std::invalid_argument*>);
  EXPECT_TRUE(starts_with(Context{}, field<Backend>(&Context::backend, kAuto), field<void*>(&Context::stream),
                          field<void*>(&Context::workspace), field<std::size_t>(&Context::workspace_size),
                          field<void*>(&Context::state)));
}

TEST(Surface, Calls) {
  EXPECT_TRUE(is_defined<void(const Tensors&, const Options&, const Context&)>(attention));
  EXPECT_TRUE(is_defined<void(const Tensors&, const KVCache&, const Options&, const Context&)>(cached_attention));
  EXPECT_TRUE(is_defined<void(std::span<const Partial>, const Partial&, const Context&)>(merge));
  EXPECT_TRUE(
      is_defined<void(const Tensor&, const Tensor&, const KVCache&, const Tensor&, const Context&)>(write_cache));
  EXPECT_TRUE(is_defined<void(const KVCache&, const Tensor&, const Context&)>(find_prefixes));
  EXPECT_TRUE(is_defined<std::size_t(const Tensors&, const Options&, const Context&)>(workspace_bytes));
  EXPECT_TRUE(is_defined<std::size_t(const Tensors&, const KVCache&, const Options&, const Context&)>(workspace_bytes));
  EXPECT_TRUE(is_defined<std::string(const Tensors&, const Options&, const Context&)>(explain));
  EXPECT_TRUE(is_defined<std::string(const Tensors&, const KVCache&, const Options&, const Context&)>(explain));

  // The arguments that may be left out.
  static_assert(requires(Tensors tensors, KVCache cache, Partial part, std::span<const Partial> parts) {
    attention(tensors);
    cached_attention(tensors, cache);
    merge(parts, part);
    find_prefixes(cache, tensors.out);
    workspace_bytes(tensors);
    workspace_bytes(tensors, cache);
    explain(tensors);
    explain(tensors, cache);
  });
}

TEST(Surface, Tables) {
  EXPECT_TRUE(is_defined<void(const Tensor&, const RopeFrequencies&)>(fill_rope_table));
  EXPECT_TRUE(is_defined<std::optional<Int>(const RopeFrequencies&)>(max_rope_positions));
  EXPECT_TRUE(is_defined<void(const Tensor&, const HeadShard&)>(fill_alibi_slopes));
  EXPECT_TRUE(is_defined<void(const Tensor&, Int)>(fill_logn_table));
  static_assert(requires(Tensor table) {
    fill_rope_table(table);
    fill_alibi_slopes(table);
  });

  using Scaling = decltype(RopeFrequencies::scaling);  // which may gain alternatives
  EXPECT_TRUE(starts_with(RopeFrequencies{}, field<double>(&RopeFrequencies::theta, 10000),
                          field<Scaling>(&RopeFrequencies::scaling), field<Bound>(&RopeFrequencies::length)));
  EXPECT_TRUE(count_from_zero(Scaling(LinearScaling{}).index(), Scaling(DynamicNtkScaling{}).index(),
                              Scaling(Llama3Scaling{}).index(), Scaling(YarnScaling{}).index(),
                              Scaling(LongRopeScaling{}).index()));
  EXPECT_TRUE(starts_with(HeadShard{}, field<Int>(&HeadShard::rank), field<Int>(&HeadShard::ranks, 1)));
}

TEST(Surface, Scalings) {
  EXPECT_TRUE(
      starts_with(std::get<LinearScaling>(RopeFrequencies{}.scaling), field<double>(&LinearScaling::factor, 1)));
  EXPECT_TRUE(starts_with(DynamicNtkScaling{}, field<double>(&DynamicNtkScaling::factor, 1),
                          field<Int>(&DynamicNtkScaling::trained_length)));
  EXPECT_TRUE(starts_with(
      Llama3Scaling{}, field<double>(&Llama3Scaling::factor, 8), field<Int>(&Llama3Scaling::trained_length, 8192),
      field<double>(&Llama3Scaling::low_freq_factor, 1), field<double>(&Llama3Scaling::high_freq_factor, 4)));
  EXPECT_TRUE(starts_with(YarnScaling{}, field<double>(&YarnScaling::factor, 1),
                          field<Int>(&YarnScaling::trained_length), field<double>(&YarnScaling::beta_fast, 32),
                          field<double>(&YarnScaling::beta_slow, 1), field<bool>(&YarnScaling::truncate, true),
                          field<double>(&YarnScaling::mscale, 1), field<double>(&YarnScaling::mscale_all_dim),
                          field<Number>(&YarnScaling::magnitude)));
  using Factors = std::vector<double>;
  EXPECT_TRUE(starts_with(
      LongRopeScaling{}, field<double>(&LongRopeScaling::factor, 1), field<Int>(&LongRopeScaling::trained_length),
      field<Factors>(&LongRopeScaling::short_factors), field<Factors>(&LongRopeScaling::long_factors),
      field<Number>(&LongRopeScaling::short_magnitude), field<Number>(&LongRopeScaling::long_magnitude)));
}

}  // namespace
}  // namespace foveal
