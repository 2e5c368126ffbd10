#include "cuda/family.h"

#include <array>
#include <cstdint>

namespace foveal::cuda {
namespace {

std::string designate(std::string_view name, const std::string& value) {
  return "." + std::string(name) + " = " + value;
}

std::string braces(std::initializer_list<Field> fields) {
  std::string list;
  for (const Field& field : fields) list += (list.empty() ? "" : ", ") + field.text;
  return "{" + list + "}";
}

template <class Visit>
void for_each_feature(const rules::Features& f, Visit visit) {
  static_assert(sizeof f == 37, "list the new feature here");
  visit("element", f.element);
  visit("mask", f.mask);
  visit("left_bound", f.left_bound);
  visit("right_bound", f.right_bound);
  visit("softcap", f.softcap);
  visit("logits", f.logits);
  visit("ragged", f.ragged);
  visit("paged", f.paged);
  visit("rope", f.rope);
  visit("own_positions", f.own_positions);
  visit("input_bias", f.input_bias);
  visit("norm", f.norm);
  visit("logn", f.logn);
  visit("chunked", f.chunked);
  visit("prefix", f.prefix);
  visit("sink_tokens", f.sink_tokens);
  visit("block_sparse", f.block_sparse);
  visit("block_map", f.block_map);
  visit("bits", f.bits);
  visit("tree", f.tree);
  visit("alibi", f.alibi);
  visit("symmetric", f.symmetric);
  visit("relative", f.relative);
  visit("buckets", f.buckets);
  visit("own_new_len", f.own_new_len);
  visit("latent", f.latent);
  visit("two_tables", f.two_tables);
  visit("two_pools", f.two_pools);
  visit("cyclic", f.cyclic);
  visit("shift", f.shift);
  visit("beams", f.beams);
  visit("staged", f.staged);
  visit("invariant", f.invariant);
  visit("products", f.products);
  visit("input", f.input);
  visit("stored", f.stored);
  visit("output", f.output);
}

}  // namespace

int most_earlier_keys(const rules::Problem& p) {
  if (!p.features.left_bound || p.top_left) return kMaxTokens;
  return p.features.chunked ? min(p.reach_left, p.pattern.chunk - 1) : p.reach_left;
}

bool has_aligned_rows(const rules::View& view, int channels, rules::Element element) {
  if (!view.data && view.channel == 0) return true;
  const i64 bytes = rules::bytes_of(element);
  const auto address = static_cast<i64>(reinterpret_cast<std::uintptr_t>(view.data));
  return view.channel == bytes && (address | view.batch | view.token | view.head | channels * bytes) % 16 == 0;
}

bool has_aligned_codes(const rules::View& view, int bytes) {
  const auto address = static_cast<i64>(reinterpret_cast<std::uintptr_t>(view.data));
  return view.channel == 1 && (address | view.batch | view.token | view.head) % bytes == 0;
}

bool has_aligned_second_pool(const rules::Problem& p, int bytes) {
  const auto address = [](const char* pool) { return reinterpret_cast<std::uintptr_t>(pool); };
  return !p.features.two_pools || (address(p.cache.second_k) | address(p.cache.second_v)) % bytes == 0;
}

bool has_aligned_keys_and_values(const rules::Problem& p) {
  const rules::Element stored = p.features.stored_element();
  return has_aligned_rows(p.k, p.dim, stored) && has_aligned_rows(p.v, p.v_dim, stored) && has_aligned_second_pool(p);
}

bool has_aligned_output(const rules::Problem& p) {
  const rules::Features& f = p.features;
  if (f.output == rules::Element::kNone) return has_aligned_rows(p.out, p.v_dim, f.element);
  return p.v_dim % 8 == 0 && has_aligned_codes(p.out, f.output == rules::Element::kNvfp4 ? 4 : 8);
}

Field::Field(std::string_view name, int value) : text(designate(name, std::to_string(value))) {}

Field::Field(std::string_view name, bool value) : text(designate(name, value ? "true" : "false")) {}

Field::Field(std::string_view name, rules::Element value) {
  static constexpr std::array kNames{"kNone", "kBool", "kFloat16", "kBFloat16", "kFloat32", "kE4M3", "kInt8", "kNvfp4"};
  text = designate(name, std::string("rules::Element::") + kNames.at(static_cast<std::size_t>(value)));
}

Field::Field(std::string_view name, rules::RopeStyle value) {
  static constexpr std::array kNames{"kNone", "kNeox", "kGptj"};
  text = designate(name, std::string("rules::RopeStyle::") + kNames.at(static_cast<std::size_t>(value)));
}

Field::Field(std::string_view name, rules::BitLayout value) {
  static constexpr std::array kNames{"kNone", "kRows", "kFragments"};
  text = designate(name, std::string("rules::BitLayout::") + kNames.at(static_cast<std::size_t>(value)));
}

// Leaves out the features that are off.
Field::Field(std::string_view name, const rules::Features& value) {
  std::string list;
  for_each_feature(value, [&](std::string_view feature, auto setting) {
    if (setting != decltype(setting){}) list += (list.empty() ? "" : ", ") + Field(feature, setting).text;
  });
  text = designate(name, "{" + list + "}");
}

Field::Field(std::string_view name, std::initializer_list<Field> members) : text(designate(name, braces(members))) {}

KernelSource variant_source(std::string_view kernel, std::string_view type, std::initializer_list<Field> fields) {
  const std::string include = "#include \"cuda/kernels/" + std::string(kernel);
  return {.name = "foveal_" + std::string(kernel),
          .text = include + "/variant" + ".h\"\nnamespace foveal::cuda {\nconstexpr " + std::string(type) +
                  " kVariant" + braces(fields) + ";\n}\n" + include + "/kernel" + ".cuh\"\n"};
}

}  // namespace foveal::cuda
