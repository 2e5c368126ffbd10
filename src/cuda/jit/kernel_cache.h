// Compiled kernels on disk, shared by every process of one user.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace foveal::cuda {

struct Binary {
  std::string cubin;  // or PTX, for a GPU of a generation that NVRTC does not know
  std::string log;    // of the compiler: registers, spills and notes

  bool operator==(const Binary&) const = default;
};

// The 128-bit FNV-1a hash of a list of strings. It guards against accidents; the folder's permissions guard the rest.
class Digest {
 public:
  Digest& add(std::string_view bytes);
  std::string hex() const;

 private:
  __uint128_t state_ = __uint128_t{0x6c62272e07bb0142} << 64 | 0x62b821756295c58d;
};

// It never fails: what cannot be read is compiled again, and what cannot be written lasts as long as the process.
class KernelCache {
 public:
  // A folder that another user could write to is not used, and neither is an empty path.
  explicit KernelCache(std::string folder) : folder_(std::move(folder)) {}

  // kernels/ in the first of $FOVEAL_CACHE_DIR, $XDG_CACHE_HOME/foveal and ~/.cache/foveal that is set.
  static KernelCache from_environment();

  std::optional<Binary> find(const std::string& key) const;
  bool store(const std::string& key, const Binary& binary) const;  // whether it could
  std::string describe() const;

 private:
  bool is_private() const;
  bool make_writable() const;

  std::string folder_;
};

}  // namespace foveal::cuda
