#include "cuda/jit/compiler.h"

#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <future>
#include <thread>
#include <vector>

#include "core/backend.h"
#include "cuda/jit/kernel_headers.h"

namespace foveal::cuda {
namespace {

namespace fs = std::filesystem;

class DiskCache : public testing::Test {
 protected:
  ~DiskCache() override { fs::remove_all(root); }

  std::vector<fs::path> entries() const { return {fs::directory_iterator(folder), fs::directory_iterator()}; }

  const fs::path root = fs::path(testing::TempDir()) / ("foveal-cache-" + std::to_string(getpid()));
  const fs::path folder = root / "nested" / "kernels";
  const KernelCache cache{folder};
  const Binary binary{.cubin = std::string("code\0with\0zeros", 15), .log = "8 registers"};
};

TEST_F(DiskCache, ReturnsWhatWasStored) {
  EXPECT_EQ(cache.find("a"), std::nullopt);
  cache.store("a", binary);
  EXPECT_EQ(KernelCache(folder).find("a"), binary);
  EXPECT_EQ(cache.find("b"), std::nullopt);
  EXPECT_EQ(entries(), std::vector{folder / "a"});
  EXPECT_EQ(fs::status(folder).permissions(), fs::perms::owner_all);
}

TEST_F(DiskCache, MissesAnEntryThatIsCutShortOrChanged) {
  cache.store("a", binary);
  for (auto size = fs::file_size(folder / "a"); size-- > 0;) {
    fs::resize_file(folder / "a", size);
    EXPECT_EQ(cache.find("a"), std::nullopt) << size << " bytes";
  }
  cache.store("a", binary);
  std::fstream(folder / "a").seekp(-1, std::ios::end).put('!');
  EXPECT_EQ(cache.find("a"), std::nullopt);
}

TEST_F(DiskCache, AvoidsAFolderThatOthersCanWriteTo) {
  cache.store("a", binary);
  fs::permissions(folder, fs::perms::all);
  cache.store("b", binary);
  EXPECT_EQ(cache.find("a"), std::nullopt);
  EXPECT_EQ(entries().size(), 1);
  EXPECT_TRUE(cache.describe().starts_with("in memory"));
}

TEST_F(DiskCache, ShowsOnlyWholeEntriesWhileOthersWrite) {
  const Binary large{.cubin = std::string(1 << 16, 'x'), .log = ""};
  cache.store("a", large);
  const auto race = [&] {
    for (int i = 0; i < 20; ++i) {
      cache.store("a", large);
      EXPECT_EQ(cache.find("a"), large);
    }
  };
  auto other = std::async(std::launch::async, race);
  race();
  other.get();
  EXPECT_EQ(entries().size(), 1);
}

TEST_F(DiskCache, FollowsTheEnvironment) {
  const auto choose = [&] {
    setenv("XDG_CACHE_HOME", root.c_str(), 1);
    setenv("FOVEAL_CACHE_DIR", (root / "nested").c_str(), 1);
    KernelCache::from_environment().store("a", binary);
    unsetenv("FOVEAL_CACHE_DIR");
    KernelCache::from_environment().store("b", binary);
    std::_Exit(0);
  };
  EXPECT_EXIT(choose(), testing::ExitedWithCode(0), "");  // in a child, whose environment may change
  EXPECT_EQ(cache.find("a"), binary);
  EXPECT_EQ(KernelCache(root / "foveal" / "kernels").find("b"), binary);
}

TEST(Digest, CountsTheCutsBetweenStrings) {
  EXPECT_EQ(Digest().add("ab").add("c").hex(), Digest().add("ab").add("c").hex());
  EXPECT_NE(Digest().add("ab").add("c").hex(), Digest().add("a").add("bc").hex());
}

class Compiler : public DiskCache {
 protected:
  void SetUp() override {
    try {
      describe_compiler();
    } catch (const std::runtime_error& error) {
      GTEST_SKIP() << error.what();
    }
  }

  static KernelSource storing(const std::string& value) {
    return {"store",
            "#include \"cuda/device/ptx/thread.cuh\"\nusing Out = int*; FOVEAL_KERNEL(store, Out, 32, 1) { *params = " +
                value + "; }"};
  }
};

TEST_F(Compiler, KeysEntriesBySourceAndArchitecture) {
  const Binary first = compile(storing("1"), 80, cache);
  EXPECT_TRUE(first.cubin.starts_with("\177ELF"));
  EXPECT_NE(compile(storing("2"), 80, cache).cubin, first.cubin);
  EXPECT_NE(compile(storing("1"), 90, cache).log.find("sm_90a"), std::string::npos);
  EXPECT_EQ(compile(storing("1"), 80, cache), first);
  EXPECT_EQ(entries().size(), 3);
}

TEST_F(Compiler, ReadsTheCacheAndRebuildsADamagedEntry) {
  const Binary first = compile(storing("1"), 80, cache);
  const fs::path entry = entries().at(0);
  cache.store(entry.filename(), binary);
  EXPECT_EQ(compile(storing("1"), 80, cache), binary);

  fs::resize_file(entry, 40);
  EXPECT_EQ(compile(storing("1"), 80, cache).cubin, first.cubin);
  EXPECT_TRUE(cache.find(entry.filename()));
}

TEST_F(Compiler, WorksWithNoWritableFolder) {
  fs::create_directories(root);
  std::ofstream(root / "nested") << "a file where the folder would be";
  EXPECT_TRUE(compile(storing("1"), 80, cache).cubin.starts_with("\177ELF"));
  EXPECT_TRUE(compile(storing("1"), 80, KernelCache("")).cubin.starts_with("\177ELF"));
}

TEST_F(Compiler, ReadsAFolderThatItCannotWriteTo) {
  const Binary first = compile(storing("1"), 80, cache);
  const auto serve = [&] {
    using enum fs::perms;
    for (const fs::path& path : {root, root / "nested"}) fs::permissions(path, owner_all | group_exec | others_exec);
    fs::permissions(folder, all & ~(owner_write | group_write | others_write));
    constexpr uid_t kNobody = 65534;
    if (geteuid() == 0 && seteuid(kNobody) != 0) std::_Exit(2);
    const bool worked = !precompile(storing("1"), 80, cache) && compile(storing("2"), 80, cache).cubin != first.cubin;
    std::_Exit(worked ? 0 : 1);
  };
  EXPECT_EXIT(serve(), testing::ExitedWithCode(0), "");
  fs::permissions(folder, fs::perms::owner_all);
  EXPECT_EQ(entries().size(), 1);
}

TEST_F(Compiler, WorksOnAFullDiskButDoesNotPrecompileThere) {
  const auto serve = [&] {
    const rlimit room{.rlim_cur = 100, .rlim_max = 100};
    std::signal(SIGXFSZ, SIG_IGN);
    if (setrlimit(RLIMIT_FSIZE, &room) != 0 || compile(storing("1"), 80, cache).cubin.empty()) std::_Exit(2);
    try {
      precompile(storing("1"), 80, cache);
    } catch (const std::runtime_error& error) {
      std::_Exit(std::string_view(error.what()).starts_with("could not write to the kernel cache") ? 0 : 1);
    }
  };
  EXPECT_EXIT(serve(), testing::ExitedWithCode(0), "");
  EXPECT_TRUE(entries().empty());
}

TEST_F(Compiler, EightProcessesShareAnEmptyCacheWhileOneIsKilled) {
  const Binary expected = compile(storing("1"), 80, KernelCache(""));
  const auto works = [&] { return compile(storing("1"), 80, cache).cubin == expected.cubin; };
  const pid_t victim = fork();
  ASSERT_GE(victim, 0);
  if (victim == 0) {
    for (;;) cache.store("a", expected);  // so that it dies in the middle of an entry
  }
  std::vector<pid_t> survivors(7);
  for (pid_t& process : survivors) {
    if ((process = fork()) == 0) std::_Exit(works() ? 0 : 1);
  }
  while (!cache.find("a")) std::this_thread::yield();
  kill(victim, SIGKILL);
  waitpid(victim, nullptr, 0);
  for (const pid_t process : survivors) {
    int status = -1;
    EXPECT_EQ(waitpid(process, &status, 0), process);
    EXPECT_EQ(status, 0);
  }
  EXPECT_EQ(cache.find("a"), expected);
  EXPECT_FALSE(precompile(storing("1"), 80, cache));
}

TEST_F(Compiler, SaysWhatWentWrong) {
  const auto error_of = [&](const KernelSource& source, int arch) -> std::string {
    try {
      compile(source, arch, cache);
    } catch (const std::runtime_error& error) {
      return error.what();
    }
    return "";
  };
  EXPECT_NE(error_of(storing("unknown_name"), 80).find("\"unknown_name\" is undefined"), std::string::npos);
  EXPECT_FALSE(fs::exists(folder));
}

TEST_F(Compiler, MakesPtxForAnUnknownGeneration) {
  EXPECT_NE(compile(storing("1"), 990, cache).cubin.find(".target sm_"), std::string::npos);  // PTX, for the driver
}

TEST_F(Compiler, ParsesEachKernelHeaderAlone) {
  for (const KernelHeader& header : kernel_headers()) {
    EXPECT_NO_THROW(compile({"alone", std::string("#include \"") + header.path + "\"\n"}, 90, cache)) << header.path;
  }
}

TEST(KernelHeaders, IncludeOnlyEachOther) {
  const std::string_view opening = "#include ";
  int includes = 0;
  for (const KernelHeader& header : kernel_headers()) {
    const std::string_view text = header.text;
    for (auto at = text.find(opening); at != std::string::npos; at = text.find(opening, at + 1), ++includes) {
      const std::string_view rest = text.substr(at + opening.size() + 1),
                             path = rest.substr(0, rest.find_first_of("\">"));
      EXPECT_TRUE(std::ranges::any_of(kernel_headers(), [&](const KernelHeader& other) { return other.path == path; }))
          << header.path << " includes " << path;
    }
  }
  EXPECT_GT(includes, 0);
}

TEST(Machine, IsDescribedWithOrWithoutAGpu) {
  const std::string lines = describe_machine();
  for (const char* subject : {"Kernel compiler: ", "Kernel cache: ", "CUDA driver: "}) {
    EXPECT_NE(lines.find(subject), std::string::npos) << lines;
  }
}

}  // namespace
}  // namespace foveal::cuda
