#include "misuse.h"

#include <map>

#include "core/schema.h"
#include "foveal/c_api.h"

namespace foveal::test {
namespace {

using core::Kind;

constexpr int kCalls = 300;

class Caller {
 public:
  explicit Caller(Data& random) : random_(random) {}
  ~Caller() {
    for (const auto& [handle, type] : live_) destroy(handle, type);
  }

  void call_any() {
    const int choice = random_.below(10);
    if (choice < 2) return create(any_type());
    const std::string name = any_name();
    void* handle = any_handle();
    if (choice == 2) return destroy_as(handle, any_type());
    if (choice == 3) return set_backend(handle, name);
    if (choice == 4) return set_theta(handle, random_.one_in(2) ? "theta" : name);
    if (choice == 5) return attend(handle, any_handle());
    set_option(handle, name, Kind(random_.below(std::ssize(core::kKindNames))));
  }

 private:
  enum class Type { kCall, kContext, kFrequencies };

  Type any_type() { return Type(random_.below(3)); }
  void* any_handle() { return handles_[random_.below(std::ssize(handles_))]; }

  // An option's name, perhaps cut short, lengthened or with a byte changed.
  std::string any_name() {
    std::string name(core::schema()[random_.below(std::ssize(core::schema()))].name);
    const int place = random_.below(std::ssize(name)), change = random_.below(8);
    if (change == 0) name.resize(place);
    if (change == 1) name.append(std::size_t{1} << random_.below(17), name[place]);
    if (change == 2) name[place] = char(1 + random_.below(255));
    return name;
  }

  bool is(void* handle, Type type) const { return live_.contains(handle) && live_.at(handle) == type; }

  static void expect(foveal_status_code code, foveal_status_code wanted) {
    if (code == wanted && (code == FOVEAL_OK || *foveal_last_error() != 0)) return;
    throw std::logic_error(core::join("status ", code, " in place of ", wanted, ": ", foveal_last_error()));
  }

  void create(Type type) {
    foveal_call* call = nullptr;
    foveal_context* context = nullptr;
    foveal_rope_frequencies* frequencies = nullptr;
    if (type == Type::kCall) expect(foveal_call_create(&call), FOVEAL_OK);
    if (type == Type::kContext) expect(foveal_context_create(&context), FOVEAL_OK);
    if (type == Type::kFrequencies) expect(foveal_rope_frequencies_create("linear", &frequencies), FOVEAL_OK);
    void* const made[] = {call, context, frequencies};
    live_.emplace(handles_.emplace_back(made[int(type)]), type);
  }

  static foveal_status_code destroy(void* handle, Type type) {
    if (type == Type::kCall) return foveal_call_destroy(static_cast<foveal_call*>(handle));
    if (type == Type::kContext) return foveal_context_destroy(static_cast<foveal_context*>(handle));
    return foveal_rope_frequencies_destroy(static_cast<foveal_rope_frequencies*>(handle));
  }

  void destroy_as(void* handle, Type type) {
    expect(destroy(handle, type), is(handle, type) ? FOVEAL_OK : FOVEAL_BAD_HANDLE);
    if (is(handle, type)) live_.erase(handle);
  }

  void set_backend(void* handle, const std::string& no_backend) {
    const bool known = random_.one_in(2);
    const auto code =
        foveal_context_set_backend(static_cast<foveal_context*>(handle), known ? "cpu" : no_backend.c_str());
    expect(code, !is(handle, Type::kContext) ? FOVEAL_BAD_HANDLE : known ? FOVEAL_OK : FOVEAL_INVALID_ARGUMENT);
  }

  void set_theta(void* handle, const std::string& name) {
    const auto code = foveal_rope_frequencies_set_real(static_cast<foveal_rope_frequencies*>(handle), name.c_str(), 2);
    if (!is(handle, Type::kFrequencies)) return expect(code, FOVEAL_BAD_HANDLE);
    expect(code, name == "theta" ? FOVEAL_OK : FOVEAL_INVALID_ARGUMENT);
  }

  // No call has a q.
  void attend(void* call, void* context) {
    const auto code = foveal_attention(static_cast<foveal_call*>(call), static_cast<foveal_context*>(context));
    expect(code, is(call, Type::kCall) && is(context, Type::kContext) ? FOVEAL_INVALID_ARGUMENT : FOVEAL_BAD_HANDLE);
  }

  foveal_status_code set(foveal_call* call, const char* name, Kind kind, const char* choice) {
    const foveal_tensor absent{};
    if (kind == Kind::kTensor) return foveal_call_set_tensor(call, name, &absent);
    if (kind == Kind::kInteger) return foveal_call_set_integer(call, name, random_.below(9));
    if (kind == Kind::kReal) return foveal_call_set_real(call, name, random_.normal());
    if (kind == Kind::kFlag) return foveal_call_set_flag(call, name, random_.one_in(2));
    return foveal_call_set_choice(call, name, choice);
  }

  void set_option(void* handle, const std::string& name, Kind kind) {
    const std::span schema = core::schema();
    const auto option = std::ranges::find(schema, name, &core::Option::name);
    const bool has_choices = option != schema.end() && !option->choices.empty();
    const auto code = set(static_cast<foveal_call*>(handle), name.c_str(), kind, has_choices ? option->choices[1] : "");
    if (!is(handle, Type::kCall)) return expect(code, FOVEAL_BAD_HANDLE);
    if (option == schema.end()) return expect(code, FOVEAL_INVALID_ARGUMENT);
    expect(code, option->member.kind == kind ? FOVEAL_OK : FOVEAL_TYPE_ERROR);
  }

  Data& random_;
  std::vector<void*> handles_{nullptr, this};  // and all that were ever created
  std::map<void*, Type> live_;
};

}  // namespace

void misuse_c_api(Data& random) {
  Caller caller(random);
  for (int i = 0; i < kCalls; ++i) caller.call_any();
}

}  // namespace foveal::test
