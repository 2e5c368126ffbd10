#include "gpt/plugin.h"

#include <cstdlib>
#include <optional>

#include "gpt/call.h"
#include "gpt/ulysses.h"
#include "plugin/errors.h"

namespace foveal::trt::gpt {
namespace {

// TensorRT-LLM's builder sets this, since TensorRT then enqueues made-up inputs, and some of ours hold addresses.
bool is_building() {
  const char* value = std::getenv("IS_BUILDING");
  return value != nullptr && std::string_view(value) == "1";
}

// TensorRT does not know which inputs lie on the host. It hands over the caller's pointers, or in a build its own.
void check_host_inputs(const Buffers& buffers) {
  for (const Buffer& input : buffers.inputs) {
    if (input.device != Device{} || !input.data || device_of(input.data) == Device{}) continue;
    refuse(input.name, " is in a GPU's memory; bind host memory to it, and set IS_BUILDING=1 while an engine is built");
  }
}

// A phase, planned and checked before anything is written. It is one call, unless the workspace is too small for that:
// some calls copy each sequence's keys, and the workspace has room only for the longest request's.
class Phase {
 public:
  Phase(const Batch& batch, const Part& whole, const Tensors& given, const Launcher& launcher)
      : batch_(batch), given_(given), tokens_(given), launcher_(launcher) {
    Part part = whole;
    if (batch.settings.cp_size > 1) {
      tokens_ = ulysses_.emplace(batch, whole, launcher_).tokens();
      part.first_token = 0;
    }
    add(part);
  }

  void enqueue(const Communicator* communicator) {
    if (ulysses_) ulysses_->gather(given_, *communicator, launcher_);
    for (const Part& part : parts_) attend(batch_, part, tokens_, launcher_);
    if (ulysses_) ulysses_->scatter(given_, *communicator, launcher_);
  }

 private:
  void add(const Part& part) {
    const bool skips_rows = batch_.settings.cross && part.ragged && part.later_chunks && part.count > 1;
    if (!skips_rows && fits(batch_, part, tokens_, launcher_)) return parts_.push_back(part);
    if (!can_halve(batch_, part)) {
      refuse("the workspace is too small for the ", part.prefill ? "prefill" : "decode", " of ", part.count,
             " sequences from ", part.first, " on; it must have the size that the plugin asks for",
             part.ragged && part.drafts ? ", and fewer drafts of variable length may wrap around the cache" : "");
    }
    const auto [front, back] = halve(batch_, part);
    add(front);
    add(back);
  }

  const Batch& batch_;
  Tensors given_, tokens_;
  Launcher launcher_;
  std::optional<Ulysses> ulysses_;
  std::vector<Part> parts_;
};

}  // namespace

Plugin::Plugin(Settings settings) : s_(std::move(settings)) { check(s_); }

ShapeExpr Plugin::output_shape(std::string_view output, std::span<const ShapeExpr> inputs) const {
  if (output == kPresentCache) return inputs[index_of_input(s_, kPastCache)];
  ShapeExpr shape = inputs[0];
  const std::size_t rank = s_.packed ? 2 : 3;
  if (shape.size() != rank) {
    refuse(kQkv, " has ", shape.size(), " axes; it must have ", rank, ", since remove_input_padding is ", s_.packed);
  }
  const Size width = Size{s_.heads} * s_.head_size;
  shape.back() = width;
  if (output == kOutputScales) {
    shape[rank - 2] = divide_up(shape[rank - 2], kNvfp4TileTokens) * kNvfp4TileTokens;
    shape.back() = round_up<Size>(width / kNvfp4Block, kNvfp4TileBlocks);
  }
  return shape;
}

void Plugin::initialize() const {
  if (!is_building()) communicator();
}

const Communicator* Plugin::communicator() const {
  if (s_.cp_size == 1) return nullptr;
  const std::lock_guard lock(mutex_);
  if (!communicator_) communicator_ = open_communicator(s_.cp_group);
  return communicator_.get();
}

void Plugin::enqueue(const Buffers& buffers, Launcher& launcher) const {
  if (is_building()) return;
  if (launcher.device().kind == Device::Kind::kCuda) check_host_inputs(buffers);
  if (s_.skippable && host_values<char>(buffers.input(kSkip), 1)[0] != 0) return;
  const Batch batch = read_batch(s_, buffers);
  const Tensors tokens = tokens_of(batch);
  std::optional<Phase> prefill, decode;
  for (const Part& part : batch.phases) (part.prefill ? prefill : decode).emplace(batch, part, tokens, launcher);
  const Size progress = prefill ? host_values<Size>(batch[kProgress], 1)[0] : 0;
  const RecordProgress record = progress != 0 ? bind_progress(reinterpret_cast<void*>(progress)) : nullptr;
  const Communicator* ranks = communicator();

  if (s_.has_linear_cache()) launcher.copy_unless_same(buffers.output(kPresentCache), batch[kPastCache]);
  if (prefill) prefill->enqueue(ranks);
  if (record) record(s_.layer, launcher.stream());
  if (decode) decode->enqueue(ranks);
}

}  // namespace foveal::trt::gpt
