#include "core/schema.h"

#include <algorithm>
#include <utility>

#include "core/lower/views.h"
#include "core/member.h"

namespace foveal::core {
namespace {

using enum Contents;
using enum Dim;
using rules::Problem;

constexpr Option output(std::string_view name, Member member, Written written = Written::kAlways) {
  return {.name = name, .member = member, .written = written};
}

void lower_logn(const Tensor& logn, Problem& p) {
  p.features.logn = true;
  p.inputs.logn = view_of(logn, kNoAxis, -1, kNoAxis, kNoAxis);
  p.inputs.logn_positions = int(logn.shape[0]);
}

void lower_sinks(const Tensor& sinks, Problem& p) { p.sinks = per_head_view(sinks); }

void lower_prefixes(const Tensor& prefixes, Problem& p) { p.prefixes = view_of(prefixes, -3, -2, kNoAxis, -1); }

void lower_gate(const Tensor& gate, Problem& p) {
  using enum rules::GateLayout;
  const rules::View view = p.gate = view_of(gate, -4, kTokenAxis, kHeadAxis, kChannelAxis);
  const i64 bytes = bytes_of(gate.dtype), address = i64(reinterpret_cast<std::uintptr_t>(view.data));
  const bool has_quads =
      view.channel == bytes && (address | view.batch | view.token | view.head | p.v_dim * bytes) % (4 * bytes) == 0;
  p.features.gate = element_of(gate.dtype);
  p.features.gate_layout = view.channel == 0 ? kPerHead : has_quads ? kQuads : kAny;
}

// Exported torch programs store the flat names and the index of a choice, so neither may change.
constexpr const char* kRopeStyles[] = {"neox", "gptj"};
constexpr const char* kCausalModes[] = {"none", "bottom_right", "top_left"};
constexpr const char* kBitLayouts[] = {"rows", "tensorrt_llm"};
constexpr const char* kPrecisions[] = {"native", "8bit", "fp8", "int8"};

constexpr Option kSchema[] = {
    {"q", member<&Tensors::q>},
    {"k", member<&Tensors::k>},
    {"v", member<&Tensors::v>},
    output("out", member<&Tensors::out>),
    output("lse", member<&Tensors::lse>),

    {"q_offsets", member<&Sequences::q_offsets>, kIndices},
    {"kv_offsets", member<&Sequences::kv_offsets>, kIndices, {kBatchPlusOne}},
    {"q_lengths", member<&Sequences::q_lengths>, kIndices, {kBatch}},
    {"kv_lengths", member<&Sequences::kv_lengths>, kIndices, {kBatch}},
    {"max_q_len", member<&Sequences::max_q_len>},
    {"max_kv_len", member<&Sequences::max_kv_len>},

    {"qkv_bias.q", member<&Inputs::qkv_bias, &QKV::q>, kLikeQ, {kHeads, kDim}},
    {"qkv_bias.k", member<&Inputs::qkv_bias, &QKV::k>, kLikeQ, {kKvHeads, kDim}},
    {"qkv_bias.v", member<&Inputs::qkv_bias, &QKV::v>, kLikeQ, {kKvHeads, kVDim}},
    {"qk_norm.q", member<&Inputs::qk_norm, &QKNorm::q>, kWeights},
    {"qk_norm.k", member<&Inputs::qk_norm, &QKNorm::k>, kWeights},
    {"qk_norm.v", member<&Inputs::qk_norm, &QKNorm::v>, kWeights},
    {"qk_norm.across_heads", member<&Inputs::qk_norm, &QKNorm::across_heads>},
    {"qk_norm.epsilon", member<&Inputs::qk_norm, &QKNorm::epsilon>},
    {"logn", member<&Inputs::logn>, kWeights, {kPositions}, lower_logn},

    {"rope.table", member<&Rope::table>},
    {"rope.cos", member<&Rope::cos>},
    {"rope.sin", member<&Rope::sin>},
    {.name = "rope.style", .member = member<&Rope::style>, .choices = kRopeStyles},
    {"rope.first_channel", member<&Rope::first_channel>},
    {"rope.axes", member<&Rope::axes>, kIndices},
    {"positions", member<&Rope::positions>, kIndices},
    {"position_offsets", member<&Rope::position_offsets>, kIndices, {kBatch}},

    {.name = "causal", .member = member<&Mask::causal>, .choices = kCausalModes},
    {"window.left", member<&Mask::window, &Window::left>},
    {"window.right", member<&Mask::window, &Window::right>},
    {"mask", member<&Mask::dense>},
    {"chunk", member<&Mask::chunk>},
    {"prefix_lengths", member<&Mask::prefix_lengths>, kIndices, {kBatch}},
    {"sink_tokens", member<&Mask::sink_tokens>},
    {"block_sparse.block_size", member<&Mask::block_sparse, &BlockSparse::block_size>},
    {"block_sparse.local_blocks", member<&Mask::block_sparse, &BlockSparse::local_blocks>},
    {"block_sparse.vertical_stride", member<&Mask::block_sparse, &BlockSparse::vertical_stride>},
    {"block_sparse.head_step", member<&Mask::block_sparse, &BlockSparse::head_step>},
    {"block_map.keep", member<&Mask::block_map, &BlockMap::keep>},
    {"block_map.rows", member<&Mask::block_map, &BlockMap::rows>},
    {"block_map.keys", member<&Mask::block_map, &BlockMap::keys>},
    {"bit_mask.words", member<&Mask::bit_mask, &BitMask::words>},
    {.name = "bit_mask.layout", .member = member<&Mask::bit_mask, &BitMask::layout>, .choices = kBitLayouts},
    {"bit_mask.first_rows", member<&Mask::bit_mask, &BitMask::first_rows>, kIndices, {kBatch}},
    {"tree.words", member<&Mask::tree, &Tree::words>},
    {"tree.depths", member<&Mask::tree, &Tree::depths>, kIndices, {kBatchOrOne, kTokens}},
    {"key_list.indices", member<&Mask::key_list, &KeyList::indices>, kIndices},
    {"key_list.rows", member<&Mask::key_list, &KeyList::rows>},
    {"key_list.keys", member<&Mask::key_list, &KeyList::keys>},
    {"key_list.counts", member<&Mask::key_list, &KeyList::counts>, kIndices},
    {"key_list.slots", member<&Mask::key_list, &KeyList::slots>},

    {"scale", member<&Score::scale>},
    {"softcap", member<&Score::softcap>},
    {"sinks", member<&Score::sinks>, kWeights, {kHeads}, lower_sinks},
    {"alibi.slopes", member<&Score::alibi, &Alibi::slopes>, kWeights},
    {"alibi.scaled", member<&Score::alibi, &Alibi::scaled>},
    {"alibi.symmetric", member<&Score::alibi, &Alibi::symmetric>},
    {"relative_bias.table", member<&Score::relative_bias, &RelativeBias::table>},
    {"relative_bias.max_distance", member<&Score::relative_bias, &RelativeBias::max_distance>},
    {"relative_bias.bidirectional", member<&Score::relative_bias, &RelativeBias::bidirectional>},

    {.name = "precision", .member = member<&Quantization::precision>, .choices = kPrecisions},
    {"qkv_scales.q", member<&Quantization::qkv_scales, &QKV::q>, kScale},
    {"qkv_scales.k", member<&Quantization::qkv_scales, &QKV::k>, kScale},
    {"qkv_scales.v", member<&Quantization::qkv_scales, &QKV::v>, kScale},
    {"out_scale", member<&Quantization::out_scale>, kScale},
    output("out_block_scales", member<&Quantization::out_block_scales>),
    {"first_out_token", member<&Quantization::first_out_token>},

    {"batch_invariant", member<&Options::batch_invariant>},
    {"sparsity.tau", member<&Options::sparsity, &Sol::tau>},
    {"sparsity.keep", member<&Options::sparsity, &Sol::keep>, kIndices},
    {.name = "gate", .member = member<&Options::gate>, .lower = lower_gate},
    {.name = "prefixes", .member = member<&Options::prefixes>, .contents = kIndices, .lower = lower_prefixes},

    output("cache.k", member<&KVCache::k>, Written::kByAppend),
    output("cache.v", member<&KVCache::v>, Written::kByAppend),
    {"cache.lengths", member<&KVCache::lengths>, kIndices},
    {"cache.page_table", member<&KVCache::page_table>, kIndices},
    {"cache.left_padding", member<&KVCache::left_padding>, kIndices, {kBatch}},
    {"cache.lengths_include_new", member<&KVCache::lengths_include_new>},
    {"cache.v_page_table", member<&KVCache::v_page_table>, kIndices},
    output("cache.second_k", member<&KVCache::second_k>, Written::kByAppend),
    output("cache.second_v", member<&KVCache::second_v>, Written::kByAppend),
    {"cache.ring", member<&KVCache::ring>},
    {"cache.ring.size", member<&KVCache::ring, &Ring::size>},
    {"cache.ring.start", member<&KVCache::ring, &Ring::start>},
    {"cache.position_shift", member<&KVCache::position_shift>},
    {"cache.beams.indirection", member<&KVCache::beams, &Beams::indirection>, kIndices},
    {"cache.beams.prompt_lengths", member<&KVCache::beams, &Beams::prompt_lengths>, kIndices, {kBatch}},
    {"cache.k_scale", member<&KVCache::k_scale>, kScale},
    {"cache.v_scale", member<&KVCache::v_scale>, kScale},
    output("cache.k_block_scales", member<&KVCache::k_block_scales>, Written::kByAppend),
    output("cache.v_block_scales", member<&KVCache::v_block_scales>, Written::kByAppend),
};

static_assert(std::ranges::count(kSchema, Kind::kTensor, [](const Option& option) { return option.member.kind; }) <=
              GivenTensors::kCapacity);

template <std::size_t kRow>
constexpr auto kTensorOf = kSchema[kRow].member.tensor;

// Unrolled, since every call pays for it: a row then costs at most two comparisons.
template <class Visit>
[[gnu::flatten]] void for_each_given_tensor(const Call& call, Visit visit) {
  const auto visit_if_given = [&](const Option& option, const Tensor* tensor) {
    if (tensor && (tensor->rank != 0 || tensor->data != nullptr)) visit(option, *tensor);
  };
  [&]<std::size_t... kRow>(std::index_sequence<kRow...>) {
    (visit_if_given(kSchema[kRow], kTensorOf<kRow>(call)), ...);
  }
  (std::make_index_sequence<std::size(kSchema)>());
}

}  // namespace

std::span<const Option> schema() { return kSchema; }

void lower_by_schema(const Call& call, Problem& problem) {
  for_each_given_tensor(call, [&](const Option& option, const Tensor& tensor) {
    if (option.lower) option.lower(tensor, problem);
  });
}

GivenTensors::GivenTensors(const Call& call) {
  for_each_given_tensor(call, [&](const Option& option, const Tensor& tensor) {
    entries_[count_++] = {&option, &tensor};
  });
}

}  // namespace foveal::core
