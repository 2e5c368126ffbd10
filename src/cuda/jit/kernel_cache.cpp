// An entry is one file: the digest of the rest, the log, a zero byte and the cubin.
#include "cuda/jit/kernel_cache.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>

namespace foveal::cuda {
namespace {

constexpr std::size_t kDigits = 32;

}  // namespace

Digest& Digest::add(std::string_view bytes) {
  constexpr __uint128_t kPrime = __uint128_t{1} << 88 | 0x13b;
  for (const unsigned char byte : bytes) state_ = (state_ ^ byte) * kPrime;
  state_ = (state_ ^ bytes.size()) * kPrime;  // so that the cuts between strings count
  return *this;
}

std::string Digest::hex() const {
  std::string digits;
  for (std::size_t i = kDigits; i-- > 0;) digits += "0123456789abcdef"[state_ >> 4 * i & 15];
  return digits;
}

KernelCache KernelCache::from_environment() {
  for (const auto& [variable, below] :
       {std::pair("FOVEAL_CACHE_DIR", "/kernels"), std::pair("XDG_CACHE_HOME", "/foveal/kernels"),
        std::pair("HOME", "/.cache/foveal/kernels")}) {
    if (const char* root = std::getenv(variable); root && *root) return KernelCache(std::string(root) + below);
  }
  return KernelCache("");
}

// Root is trusted too, so that a container image can bring a filled cache.
bool KernelCache::is_private() const {
  struct stat status {};
  return stat(folder_.c_str(), &status) == 0 && S_ISDIR(status.st_mode) &&
         (status.st_uid == geteuid() || status.st_uid == 0) && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

bool KernelCache::make_writable() const {
  std::error_code ignored;
  std::filesystem::create_directories(std::filesystem::path(folder_).parent_path(), ignored);
  mkdir(folder_.c_str(), S_IRWXU);
  return is_private() && access(folder_.c_str(), W_OK) == 0;
}

std::optional<Binary> KernelCache::find(const std::string& key) const {
  if (!is_private()) return std::nullopt;
  std::ostringstream contents;
  contents << std::ifstream(folder_ + "/" + key, std::ios::binary).rdbuf();
  const std::string_view entry = contents.view();
  if (entry.size() < kDigits) return std::nullopt;

  const std::string_view body = entry.substr(kDigits);
  if (!entry.starts_with(Digest().add(body).hex())) return std::nullopt;
  const std::size_t cut = body.find('\0');
  return Binary{.cubin = std::string(body.substr(cut + 1)), .log = std::string(body.substr(0, cut))};
}

// Readers see a whole entry or none. One that a crash cuts short fails its digest, so nothing waits for the disk.
bool KernelCache::store(const std::string& key, const Binary& binary) const {
  if (!make_writable()) return false;
  const std::string path = folder_ + "/" + key, body = binary.log + '\0' + binary.cubin;
  const std::string entry = Digest().add(body).hex() + body;

  std::string draft = path + ".XXXXXX";
  const int file = mkstemp(draft.data());
  if (file < 0) return false;
  fchmod(file, S_IRUSR | S_IWUSR | S_IRGRP | S_IROTH);  // the folder decides who may read
  const bool written = write(file, entry.data(), entry.size()) == static_cast<ssize_t>(entry.size());
  const bool published = close(file) == 0 && written && std::rename(draft.c_str(), path.c_str()) == 0;
  if (!published) unlink(draft.c_str());
  return published;
}

std::string KernelCache::describe() const {
  if (make_writable()) return folder_;
  if (is_private()) return folder_ + " (read-only)";
  return "in memory only; set FOVEAL_CACHE_DIR to a folder that only you can write to";
}

}  // namespace foveal::cuda
