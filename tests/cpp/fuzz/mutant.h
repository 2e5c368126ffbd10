// The arguments of a valid call, spoiled at random and then given exactly the memory that their views claim.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <type_traits>

#include "../random_data.h"

namespace foveal::test {

class Mutant {
 public:
  explicit Mutant(Data& random) : random_(random) {}

  // These name the fields that may change, which must outlive the mutant.
  void add(const char* name, Tensor& input) { views_.push_back({name, &input, input}); }
  void add_written(const char* name, Tensor& result) { views_.push_back({name, &result, result, /*written=*/true}); }
  template <class Field>
  void add(const char* name, Field& field) {
    scalars_.emplace_back([this, name, &field] { note(name, " = ", change(field)); });
  }

  // `view` starts where `host` does.
  void share(const Tensor& view, const Tensor& host) { find(view).host = &find(host) - views_.data(); }

  void mutate();

  // A view that is too large for memory gets an address that faults.
  void allocate();

  // Whether a backend may read the tensors: each has its memory, or claims what no memory could hold.
  bool is_backed() const { return backed_; }

  // Whether the call succeeded. Throws std::logic_error if it wrote an input, wrote anything before a refusal, or took
  // a tensor that has data for absent.
  bool survives(const std::function<void()>& call);

  // What has been changed, a line each.
  const std::string& history() const { return history_; }

 private:
  struct View {
    const char* name;
    Tensor* tensor;
    Tensor source;  // of its values
    bool written = false;
    std::optional<Int> host{};  // the view in whose buffer it lies
    Int offset = 0;             // bytes from its host's first element, or from an aligned address
    bool null = false;
    int odd_values = 0;
  };

  struct Buffer {
    std::vector<char> bytes{};
    bool written = false;
  };

  template <class... Parts>
  void note(const Parts&... parts) {
    history_ += core::join(parts..., '\n');
  }

  Int odd_integer(Int near);
  double odd_number();

  // Each returns the new value.
  Int change(Int& field) { return field = odd_integer(field); }
  double change(double& field) { return field = odd_number(); }
  bool change(bool& field) { return field = !field; }
  double change(std::vector<double>& field) { return change(field[random_.below(std::ssize(field))]); }
  template <class Enum>
  requires std::is_enum_v<Enum>
  int change(Enum& field) {
    return int(field = Enum(random_.one_in(8) ? random_.pick({-1, 3, 64}) : random_.below(3)));
  }
  template <class T>
  std::string change(std::optional<T>& field) {
    if (field && random_.one_in(4)) return field.reset(), "absent";
    return core::join(change(field ? *field : field.emplace()));
  }

  View& find(const Tensor& tensor) { return *std::ranges::find(views_, &tensor, &View::tensor); }
  View& any_given();
  void mutate_view(View& view);
  void mutate_memory(View& view);
  void resize_everywhere(Int size);
  void allocate_group(Int host);
  void fill(const View& view);

  Data& random_;
  std::vector<View> views_;
  std::vector<std::function<void()>> scalars_;
  std::vector<Buffer> buffers_;
  bool backed_ = true;
  std::string history_;
};

}  // namespace foveal::test
