#include "gpt/session.h"

#include <dlfcn.h>

#include <set>

#include "plugin/errors.h"

namespace foveal::trt::gpt {
namespace {

constexpr auto kLibrary = "libtensorrt_llm.so";

// The first of the names that the process exports, or else TensorRT-LLM or a library that it needs, such as NCCL.
template <class Function>
Function* find(const char* needed_by, std::initializer_list<const char*> names) {
  const std::unique_ptr<void, int (*)(void*)> library(dlopen(kLibrary, RTLD_LAZY | RTLD_NOLOAD), dlclose);
  for (const char* name : names) {
    void* symbol = dlsym(RTLD_DEFAULT, name);
    if (!symbol && library) symbol = dlsym(library.get(), name);
    if (symbol) return reinterpret_cast<Function*>(symbol);
  }
  refuse(needed_by, " needs ", *names.begin(), ", which this process lacks; load ", kLibrary, " first");
}

class NcclCommunicator final : public Communicator {
 public:
  explicit NcclCommunicator(std::span<const int> group)
      : ranks_(int(group.size())), nccl_(get_communicator_({group.begin(), group.end()})) {}

  void all_to_all(const void* sent, void* received, std::size_t piece_bytes, void* stream) const override {
    constexpr int kInt8 = 0;
    check(start_group_());
    int status = 0;
    for (int rank = 0; rank < ranks_ && status == 0; ++rank) {
      const std::size_t first = rank * piece_bytes;
      status = send_(static_cast<const char*>(sent) + first, piece_bytes, kInt8, rank, *nccl_, stream);
      if (status == 0)
        status = receive_(static_cast<char*>(received) + first, piece_bytes, kInt8, rank, *nccl_, stream);
    }
    const int ended = end_group_();  // even after a failure, or the thread's later calls would join the group
    check(status != 0 ? status : ended);
  }

 private:
  using GetCommunicator = std::shared_ptr<void*>(const std::set<int>& group);
  using Transfer = int(const void* data, std::size_t count, int type, int peer, void* communicator, void* stream);

  void check(int status) const {
    if (status != 0) throw std::runtime_error(join("NCCL failed among cp_group: ", error_string_(status)));
  }

  static constexpr auto kField = "a cp_size above 1";
  // getComm, which later releases moved into a namespace.
  GetCommunicator* get_communicator_ = find<GetCommunicator>(
      kField, {"_Z7getCommRKSt3setIiSt4lessIiESaIiEE", "_ZN12tensorrt_llm3_v17getCommERKSt3setIiSt4lessIiESaIiEE"});
  int (*start_group_)() = find<int()>(kField, {"ncclGroupStart"});
  int (*end_group_)() = find<int()>(kField, {"ncclGroupEnd"});
  Transfer* send_ = find<Transfer>(kField, {"ncclSend"});
  Transfer* receive_ = find<Transfer>(kField, {"ncclRecv"});
  const char* (*error_string_)(int) = find<const char*(int)>(kField, {"ncclGetErrorString"});

  int ranks_;
  std::shared_ptr<void*> nccl_;
};

}  // namespace

std::unique_ptr<Communicator> open_communicator(std::span<const int> group) {
  return std::make_unique<NcclCommunicator>(group);
}

RecordProgress bind_progress(void* progress) {
  // ContextProgress::recordEvent, whose first argument is `this`.
  return std::bind_front(
      find<void(void*, int, void*)>("host_context_progress",
                                    {"_ZN12tensorrt_llm13batch_manager15ContextProgress11recordEventEiP11CUstream_st"}),
      progress);
}

}  // namespace foveal::trt::gpt
