// TensorRT-LLM's GPTAttention.
#pragma once

#include <mutex>

#include "gpt/session.h"
#include "gpt/settings.h"
#include "plugin/spec.h"

namespace foveal::trt::gpt {

class Plugin final : public Logic {
 public:
  explicit Plugin(Settings settings);
  const Settings& settings() const { return s_; }

  ShapeExpr output_shape(std::string_view output, std::span<const ShapeExpr> inputs) const override;
  void initialize() const override;
  void enqueue(const Buffers& buffers, Launcher& launcher) const override;
  void size_workspace(const Buffers& largest, Launcher& launcher) const override;

 private:
  const Communicator* communicator() const;  // null unless there is a cp_size

  Settings s_;
  mutable std::mutex mutex_;
  mutable std::unique_ptr<Communicator> communicator_;
};

// The place of an input that is present with these settings.
std::size_t index_of_input(const Settings& settings, std::string_view name);

}  // namespace foveal::trt::gpt
