// member<&Score::alibi, &Alibi::slopes> is the Member at that path, which starts in any group of a call's arguments.
#pragma once

#include <tuple>
#include <type_traits>

#include "core/schema.h"

namespace foveal::core {
namespace detail {

// Setting a member of an optional group, such as Mask::block_sparse, turns the group on.
template <class T>
T& contents_of(T& object) {
  return object;
}
template <class T>
T& contents_of(std::optional<T>& object) {
  return object ? *object : object.emplace();
}

template <class Group, class Type>
Group group_type(Type Group::*);

// `call` is a Call or Arguments.
template <class Group>
auto& group_in(auto& call) {
  auto& o = call.options;
  if constexpr (!std::is_same_v<Group, KVCache>) {
    using Wanted = std::conditional_t<std::is_const_v<std::remove_reference_t<decltype(o)>>, const Group, Group>;
    return std::get<Wanted&>(std::tie(call.tensors, o, o.sequences, o.inputs, o.rope, o.mask, o.score, o.quantization));
  } else if constexpr (std::is_pointer_v<decltype(call.cache)>) {
    return *call.cache;
  } else {
    return call.cache;
  }
}

template <auto kFirst, auto... kRest>
auto& follow(auto& group) {
  if constexpr (sizeof...(kRest) == 0) {
    return contents_of(group).*kFirst;
  } else {
    return follow<kRest...>(contents_of(group).*kFirst);
  }
}

template <class T>
constexpr Kind kKindOf = std::is_same_v<T, Tensor>         ? Kind::kTensor
                         : std::is_same_v<T, std::int64_t> ? Kind::kInteger
                         : std::is_same_v<T, double>       ? Kind::kReal
                         : std::is_enum_v<T>               ? Kind::kChoice
                                                           : Kind::kFlag;  // a bool, or whether a group is present

template <auto kFirst, auto... kRest>
struct Path {
  using Group = decltype(group_type(kFirst));
  using Type = std::remove_reference_t<decltype(contents_of(follow<kFirst, kRest...>(std::declval<Group&>())))>;

  static void set(Arguments& arguments, const Value& value) {
    auto& member = follow<kFirst, kRest...>(group_in<Group>(arguments));
    if constexpr (kKindOf<Type> == Kind::kTensor || kKindOf<Type> == Kind::kReal) {
      member = std::get<Type>(value);
    } else if constexpr (std::is_scalar_v<Type>) {
      member = static_cast<Type>(std::get<std::int64_t>(value));
    } else if (std::get<std::int64_t>(value) != 0) {
      contents_of(member);
    }
  }

  static const Tensor* tensor([[maybe_unused]] const Call& call) {
    if constexpr (kKindOf<Type> == Kind::kTensor) {
      if (!std::is_same_v<Group, KVCache> || call.cache) return &follow<kFirst, kRest...>(group_in<Group>(call));
    }
    return nullptr;
  }
};

}  // namespace detail

template <auto... kPath>
constexpr Member member{detail::kKindOf<typename detail::Path<kPath...>::Type>, detail::Path<kPath...>::set,
                        detail::Path<kPath...>::tensor};

}  // namespace foveal::core
