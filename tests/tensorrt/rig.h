// How tests drive a plugin. The same tests are linked twice: with drivers/logic.cpp, which runs a Layer on the CPU, and
// with drivers/library.cpp, which opens the built library as TensorRT would and enqueues on a GPU.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <string>

#include "../cpp/support.h"
#include "plugin/layer.h"

namespace foveal::trt {

// A field has the type that its table advertises, or else int32.
using Fields = std::map<std::string, std::vector<double>>;
using Named = std::map<std::string, Buffer>;

// Fields as a caller gives them, with the memory that they point to.
struct EncodedFields {
  EncodedFields(const PluginSpec& spec, const Fields& fields);

  std::deque<std::string> memory;
  std::vector<GivenField> given;
};

// The layer alone, for tests of refusals.
Layer layer_of(const PluginSpec& spec, const Fields& fields);

// A file of the repository, whose root the tests run in.
std::string text_of(const std::string& path);

// Whether `act` throws std::invalid_argument, with these words in its message.
testing::AssertionResult refuses(const std::function<void()>& act, std::string_view words);

// Owns host memory, of which a GPU gets a twin. All of it is copied there before an enqueue, and back after it.
class Rig {
 public:
  struct Block {
    std::vector<char> host;
    void* twin = nullptr;
  };

  Rig() = default;
  Rig(const Rig&) = delete;
  Rig& operator=(const Rig&) = delete;
  ~Rig();

  Buffer blank(Type type, const Shape& shape);  // every bit is set, so floats are NaN
  Buffer listed(Type type, const Shape& shape, const std::vector<double>& values);
  Buffer ints(const std::vector<double>& values) { return listed(Type::kInt32, {std::ssize(values)}, values); }
  Buffer random(Type type, const Shape& shape);  // normal
  Buffer copy(const Buffer& buffer);

  // Where a plugin finds this memory, for an input that holds addresses.
  std::int64_t address_of(const void* data);

  // Takes steps where plugins run, on views that `view` makes.
  using View = std::function<Tensor(const Buffer&)>;
  void run(const std::function<void(Launcher&, const View& view)>& steps);  // the driver's

  std::deque<Block>& blocks() { return blocks_; }

 private:
  std::deque<Block> blocks_;
  std::mt19937 generator_;
};

std::vector<double> values_of(const Buffer& buffer);
bool same_bits(const Buffer& a, const Buffer& b);

// It has been created, stored, restored and cloned. Whatever it refuses is thrown as std::invalid_argument.
class Plugin {
 public:
  Plugin(Rig& rig, const PluginSpec& spec, const Fields& fields);
  ~Plugin();

  // Inputs that the layer does not have are left out. `bound` gives outputs by name; the others are new and blank.
  std::vector<Buffer> enqueue(const Named& inputs, const Named& bound = {});

  // The workspace is what the plugin asks for on these shapes, rather than on those of each enqueue.
  void set_largest(const Named& inputs) { largest_ = in_order(inputs); }

  const Layer& layer() const { return layer_; }

  // What each driver implements.
  class Driver {
   public:
    virtual ~Driver() = default;
    virtual std::vector<Buffer> outputs_for(const std::vector<Buffer>& inputs) = 0;
    virtual void enqueue(Rig& rig, const Buffers& buffers, const Buffers& largest) = 0;
  };
  static std::unique_ptr<Driver> driver_for(const PluginSpec& spec, std::span<const GivenField> fields);

 private:
  std::vector<Buffer> in_order(const Named& inputs) const;

  Rig& rig_;
  std::unique_ptr<Driver> driver_;
  Layer layer_;
  std::vector<Buffer> largest_;
};

// Also the driver's. It is null if plugins run on host memory.
void* allocate_twin(std::size_t bytes);
void free_twin(void* twin);

void run_on_cpu(const std::function<void(Launcher&, const Rig::View&)>& steps);

// Runs the layer on the CPU backend, in a workspace of exactly the size that the shell would assume, and full of NaN.
void enqueue_on_cpu(const Layer& layer, const Buffers& buffers, const Buffers& largest);

}  // namespace foveal::trt
