// A handle is a serial number that is never reused, so a destroyed or foreign one is found out without being followed.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <mutex>
#include <unordered_map>
#include <variant>

#include "core/c_api/boundary.h"
#include "core/schema.h"
#include "foveal/tables.h"

namespace foveal::c_api {

// What a foveal_call holds.
using GivenOptions = std::map<const core::Option*, core::Value>;

class Handles {
 public:
  static Handles& of_process() {
    static Handles& handles = *new Handles;  // never destroyed: other threads may call while the process exits
    return handles;
  }

  template <class Handle, class Object>
  void create(Object object, Handle** result) {
    not_null("the place for the new handle", result);
    const std::lock_guard lock(mutex_);
    objects_.emplace(++last_, std::move(object));
    *result = reinterpret_cast<Handle*>(last_);
  }

  template <class Object>
  void destroy(const void* handle) {
    const std::lock_guard lock(mutex_);
    find<Object>(handle);
    objects_.erase(reinterpret_cast<std::uintptr_t>(handle));
  }

  // `use` runs under the lock, so it only reads or changes the object.
  template <class Object, class Use>
  auto with(const void* handle, Use use) {
    const std::lock_guard lock(mutex_);
    return use(find<Object>(handle));
  }

  template <class Object>
  Object copy(const void* handle) {
    return with<Object>(handle, [](const Object& object) { return object; });
  }

 private:
  using Any = std::variant<GivenOptions, Context, RopeFrequencies>;
  static constexpr std::array kTypeNames{"foveal_call", "foveal_context", "foveal_rope_frequencies"};

  template <class Object>
  Object& find(const void* handle) {
    const auto found = objects_.find(reinterpret_cast<std::uintptr_t>(handle));
    if (Object* object = found == objects_.end() ? nullptr : std::get_if<Object>(&found->second)) return *object;
    const char* wanted = kTypeNames[std::is_same_v<Object, GivenOptions> ? 0 : std::is_same_v<Object, Context> ? 1 : 2];
    if (found != objects_.end()) refuse<BadHandle>("a ", kTypeNames[found->second.index()], " is given for a ", wanted);
    refuse<BadHandle>("the ", wanted, handle ? " has been destroyed, or was never created" : " is null");
  }

  std::mutex mutex_;
  std::unordered_map<std::uintptr_t, Any> objects_;
  std::uintptr_t last_ = 0;
};

}  // namespace foveal::c_api
