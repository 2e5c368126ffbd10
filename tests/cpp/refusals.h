// A refusal names the argument, its value and what would work, and comes before any write.
#pragma once

#include <string_view>
#include <typeinfo>

#include "support.h"

namespace foveal::test {

// Each fixture holds a valid call, which a test spoils.
class Refusals : public testing::Test, public Arena {
 protected:
  virtual void call() const = 0;
  void SetUp() override { ASSERT_NO_THROW(call()); }

  // Whether the call is refused with `words` while `field` holds `value`.
  template <class Error = std::invalid_argument, class Field>
  testing::AssertionResult refused(Field& field, std::type_identity_t<Field> value, std::string_view words) {
    std::swap(field, value);
    const testing::AssertionResult result = refused_with(typeid(Error), words);
    std::swap(field, value);
    return result;
  }

  Tensor zeros(Shape shape) { return filled(DType::kFloat32, shape, 0); }
  Tensor zero_ints(Shape shape) { return filled(DType::kInt32, shape, 0); }

  Tensors tensors;
  Options options;
  Context context;

 private:
  testing::AssertionResult refused_with(const std::type_info& type, std::string_view words) const {
    const auto before = snapshot();
    try {
      call();
    } catch (const std::exception& error) {
      if (typeid(error) != type) return testing::AssertionFailure() << "wrong type of error: " << error.what();
      if (std::string_view(error.what()).find(words) == std::string_view::npos) {
        return testing::AssertionFailure() << "the message is: " << error.what();
      }
      return snapshot() == before ? testing::AssertionSuccess() : testing::AssertionFailure() << "memory was written";
    }
    return testing::AssertionFailure() << "the call was accepted";
  }
};

}  // namespace foveal::test
